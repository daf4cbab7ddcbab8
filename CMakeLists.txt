cmake_minimum_required(VERSION 3.18)
project(xpu_llm LANGUAGES CXX)

option(XPU_LLM_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)
include(CheckCXXCompilerFlag)

# The baseline files come first, so that the linker keeps their copy of any shared inline function.
add_library(kernels STATIC csrc/cpu/dispatch.cpp csrc/cpu/team.cpp csrc/cpu/isa/portable.cpp)
target_include_directories(kernels PUBLIC csrc)

function(add_isa name gcc_flags msvc_flags)
  set(source csrc/cpu/isa/${name}.cpp)
  target_sources(kernels PRIVATE ${source})
  if(MSVC)
    set_source_files_properties(${source} PROPERTIES COMPILE_FLAGS "${msvc_flags}")
  else()
    set_source_files_properties(${source} PROPERTIES COMPILE_FLAGS "${gcc_flags}")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(kernels PRIVATE XPU_LLM_X86)
  add_isa(avx2 "-mavx2 -mfma -mf16c" "/arch:AVX2")
  add_isa(avx512_vnni "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c"
          "/arch:AVX512")
  # GCC has known AVX-VNNI since version 11.
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)
  if(HAS_AVX_VNNI OR MSVC)
    target_compile_definitions(kernels PRIVATE XPU_LLM_AVX_VNNI)
    add_isa(avx_vnni "-mavx2 -mavxvnni -mfma -mf16c" "/arch:AVX2")
  endif()
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(kernels PRIVATE OpenMP::OpenMP_CXX)
endif()

nanobind_add_module(_cpu NB_SUPPRESS_WARNINGS csrc/cpu/bindings.cpp)
target_link_libraries(_cpu PRIVATE kernels)

if(NOT MSVC)
  # Scratch memory is reused as several types. No kernel reads errno or the exception flags, and
  # saying so lets the compiler vectorize loops that select between floats.
  target_compile_options(kernels PRIVATE -fno-strict-aliasing -fno-math-errno -fno-trapping-math)
  foreach(target kernels _cpu)
    target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${XPU_LLM_WERROR}>:-Werror>)
  endforeach()
endif()

install(TARGETS _cpu LIBRARY DESTINATION xpu_llm/backends)

# The SYCL launcher ships as source, and is built against the user's own SYCL runtime.
set(launcher_root xpu_llm/backends/sycl/csrc)
install(FILES csrc/ops.h csrc/scalars.h DESTINATION ${launcher_root})
install(DIRECTORY csrc/sycl DESTINATION ${launcher_root} PATTERN kernels EXCLUDE)
