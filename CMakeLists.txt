cmake_minimum_required(VERSION 3.19)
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

# The SYCL launcher's sources, for a runtime that the wheel has no launcher for.
set(launcher_root xpu_llm/backends/sycl/csrc)
file(GLOB shared_headers csrc/*.h)
install(FILES ${shared_headers} DESTINATION ${launcher_root})
install(DIRECTORY csrc/sycl DESTINATION ${launcher_root} PATTERN kernels EXCLUDE)

set(XPU_LLM_LAUNCHERS AUTO CACHE STRING "Prebuild SYCL launchers: ON, OFF, or AUTO if pip can")
# An editable checkout compiles its launcher on first use, and again after each change.
if(XPU_LLM_LAUNCHERS
   AND SKBUILD_STATE STREQUAL "wheel"
   AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$"
   AND (MSVC OR CMAKE_SYSTEM_NAME STREQUAL "Linux"))
  include(csrc/launchers.cmake)
endif()
