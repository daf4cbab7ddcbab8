#include <nanobind/nanobind.h>

#include <algorithm>

#include "cpu/back_off.h"
#include "cpu/dict_versions.h"
#include "cpu/dispatch.h"
#include "cpu/team.h"

namespace nb = nanobind;
using namespace xpu_llm;

NB_MODULE(_cpu, module) {
  module.attr("layout_signature") = kLayoutSignature;
  module.attr("has_threads") = has_threads();

  module.def("isas", [] {
    nb::list names;
    for (const Isa& isa : supported_isas()) names.append(isa.name);
    return names;
  });

  // For its tests.
  nb::class_<BackOff>(module, "BackOff")
      .def(nb::init<>())
      .def("threads", &BackOff::threads)
      .def("record", &BackOff::record);

  module.def("op_kinds", [](size_t isa) { return supported_isas().at(isa).entries.op_kinds; });

  // The caller keeps the dicts alive, where the garbage collector can see them.
  module.def("dict_versions", [](nb::list dicts, nb::list addresses) -> nb::object {
    std::vector<PyObject*> watched;
    for (nb::handle each : dicts) {
      PyObject* dict = each.ptr();
      if (PyType_Check(dict)) dict = reinterpret_cast<PyTypeObject*>(dict)->tp_dict;
      // A built-in class may have none, and cannot change.
      if (dict == nullptr) continue;
      if (!PyDict_Check(dict) || !watch_dict(dict)) return nb::none();
      watched.push_back(dict);
    }
    // In the order of memory, which the processor can follow.
    std::sort(watched.begin(), watched.end());
    std::vector<uintptr_t> wanted;
    for (nb::handle each : addresses) wanted.push_back(nb::cast<uintptr_t>(each));
    return nb::cpp_function([watched = std::move(watched), wanted = std::move(wanted)] {
#ifdef __GNUC__
      for (uintptr_t address : wanted) __builtin_prefetch(reinterpret_cast<const void*>(address));
#endif
      return version_of(watched);
    });
  });

  // `ops` and `step` are the addresses of structs that Python built and checked.
  module.def(
      "run",
      [](size_t isa, uintptr_t ops, int count, uintptr_t step, int threads, bool is_bf16_model) {
        supported_isas().at(isa).run(reinterpret_cast<const Op*>(ops), count,
                                     *reinterpret_cast<const Step*>(step), threads, is_bf16_model);
      },
      nb::call_guard<nb::gil_scoped_release>());

  module.def(
      "search",
      [](size_t isa, uintptr_t weights, uintptr_t importance, uintptr_t trials, uintptr_t levels,
         uintptr_t scales, uintptr_t minimums, int64_t rows, int groups, int group, int trial_count,
         int level_count, bool has_minimum, int threads) {
        const auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
        supported_isas().at(isa).entries.search(
            {floats(weights), floats(importance), floats(trials), floats(levels), floats(scales),
             floats(minimums), rows, groups, group, trial_count, level_count, has_minimum},
            threads);
      },
      nb::call_guard<nb::gil_scoped_release>());

  module.def(
      "round_blocks",
      [](size_t isa, uintptr_t weights, uintptr_t scales, uintptr_t factors, uintptr_t levels,
         uintptr_t codes, uintptr_t best, int64_t rows, int blocks, int trials, int level_count,
         bool is_trellis, int threads) {
        const auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
        const auto bytes = [](uintptr_t address) { return reinterpret_cast<uint8_t*>(address); };
        supported_isas().at(isa).entries.round_blocks(
            {floats(weights), floats(scales), floats(factors), floats(levels), bytes(codes),
             bytes(best), rows, blocks, trials, level_count, is_trellis},
            threads);
      },
      nb::call_guard<nb::gil_scoped_release>());
}
