// Gives a CPU-only PyTorch two "xpu" devices, whose tensors live in host memory and whose ops are
// the CPU's. As on a GPU, mixing devices is an error. Host reads and allocations are counted.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <set>

extern "C" {
std::atomic<int64_t> host_reads, largest_allocation, live_bytes, peak_bytes;
}

namespace {

using at::Tensor;
constexpr auto kXpu = c10::DeviceType::XPU;
thread_local c10::DeviceIndex current_index = 0;

struct Guard : c10::impl::NoOpDeviceGuardImpl<kXpu> {
  c10::Device getDevice() const override { return {kXpu, current_index}; }
  void setDevice(c10::Device device) const override { current_index = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kXpu, std::exchange(current_index, device.index())};
  }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
};
C10_REGISTER_GUARD_IMPL(XPU, Guard);

// Keeps the memory of a storage on the other device alive.
struct Loan {
  c10::Storage source;
  int64_t counted_bytes;
};

Tensor relabelled(const Tensor& tensor, c10::Device device) {
  const c10::Storage& source = tensor.storage();
  auto* loan = new Loan{source, device.is_xpu() ? static_cast<int64_t>(source.nbytes()) : 0};
  largest_allocation = std::max(largest_allocation.load(), loan->counted_bytes);
  peak_bytes = std::max(peak_bytes.load(), live_bytes += loan->counted_bytes);
  const auto release = [](void* context) {
    const std::unique_ptr<Loan> ended(static_cast<Loan*>(context));
    live_bytes -= ended->counted_bytes;
  };
  c10::Storage storage({}, source.nbytes(), {source.mutable_data(), loan, release, device},
                       c10::GetCPUAllocator(), true);
  const c10::DispatchKeySet key(device.is_xpu() ? c10::DispatchKey::XPU : c10::DispatchKey::CPU);
  auto out = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, tensor.dtype());
  out.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                   tensor.storage_offset());
  return out;
}

template <class Change>
void change_tensors(c10::IValue& value, Change change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      change_tensors(item, change);
      list.set(i, item);
    }
    value = list;
  }
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> kTakeHostTensors = {"aten::copy_", "aten::index",
                                                         "aten::_index_put_impl_"};
  static const std::set<std::string> kReadOnHost = {"aten::_local_scalar_dense", "aten::equal",
                                                    "aten::nonzero", "aten::masked_select"};
  const auto& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const bool may_mix = kTakeHostTensors.count(schema.name());
  const bool copies_to_host = schema.name() == "aten::copy_" && (*stack)[first].toTensor().is_cpu();
  host_reads += copies_to_host || kReadOnHost.count(schema.name());

  std::optional<c10::Device> device;
  const auto note = [&](c10::Device seen) {
    if (seen.is_xpu() && !seen.has_index()) seen.set_index(current_index);
    TORCH_CHECK(may_mix || !device || device == seen, schema.name(), " mixes ", *device, " and ",
                seen);
    if (!device || device->is_cpu()) device = seen;
  };
  std::vector<std::pair<Tensor, Tensor>> aliases;
  for (size_t i = first; i < stack->size(); ++i) {
    c10::IValue& value = (*stack)[i];
    if (value.isDevice()) {
      note(value.toDevice());
      value = c10::Device(c10::kCPU);
    }
    change_tensors(value, [&](const Tensor& tensor) {
      if (tensor.is_xpu() || tensor.dim() > 0) note(tensor.device());
      aliases.emplace_back(tensor, tensor.is_xpu() ? relabelled(tensor, c10::kCPU) : tensor);
      return aliases.back().second;
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (auto& [original, alias] : aliases) {
    if (original.sizes() == alias.sizes() && original.strides() == alias.strides()) continue;
    const Tensor resized = relabelled(alias, *device);
    original.unsafeGetTensorImpl()->set_storage_keep_dtype(resized.storage());
    original.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
  }
  for (size_t i = first; i < stack->size(); ++i) {
    change_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [original, alias] : aliases)
        if (result.is_same(alias)) return original;
      return relabelled(result, *device);
    });
  }
}

TORCH_LIBRARY_IMPL(_, XPU, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, XPU, library) {
  for (const char* name : {"convolution", "copy_", "index.Tensor", "native_layer_norm",
                           "scaled_dot_product_attention"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  // Views must share their base's storage.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

}  // namespace
