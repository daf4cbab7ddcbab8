cmake_minimum_required(VERSION 3.18)
project(xpu_llm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc/cpu)
nanobind_add_module(_cpu NB_SUPPRESS_WARNINGS csrc/cpu/bindings.cpp)
target_link_libraries(_cpu PRIVATE kernels)

install(TARGETS _cpu LIBRARY DESTINATION xpu_llm/backends)

# The SYCL launcher ships as source, and is built against the user's own SYCL runtime.
set(launcher_root xpu_llm/backends/sycl/csrc)
install(FILES csrc/op_structs.h csrc/ops.h csrc/scalars.h DESTINATION ${launcher_root})
install(DIRECTORY csrc/sycl DESTINATION ${launcher_root} PATTERN kernels EXCLUDE)
