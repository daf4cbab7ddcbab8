#include <nanobind/nanobind.h>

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

  // `ops` and `step` are the addresses of structs that Python built and checked.
  module.def(
      "run",
      [](size_t isa, uintptr_t ops, int count, uintptr_t step, int threads) {
        supported_isas().at(isa).run(reinterpret_cast<const Op*>(ops), count,
                                     *reinterpret_cast<const Step*>(step), threads);
      },
      nb::call_guard<nb::gil_scoped_release>());
}
