# The kernels, as a static library that knows nothing of Python.
option(XPU_LLM_WERROR "Treat compiler warnings as errors" OFF)
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
find_package(OpenMP)

# The baseline files come first, so that the linker keeps their copy of any shared inline function.
add_library(kernels STATIC dispatch.cpp team.cpp isa/portable.cpp)
target_include_directories(kernels PUBLIC ..)
target_compile_features(kernels PUBLIC cxx_std_17)
set_target_properties(kernels PROPERTIES CXX_EXTENSIONS OFF)

# Adds an instruction set, if the compiler is new enough for it.
function(add_isa name gcc_flags msvc_flags)
  # clang-cl counts as MSVC, but needs a flag for each extension.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    set(flags "${msvc_flags}")
  else()
    set(flags "${gcc_flags}")
  endif()
  check_cxx_compiler_flag("${flags}" compiles_${name})
  if(compiles_${name})
    string(TOUPPER ${name} macro)
    target_compile_definitions(kernels PRIVATE XPU_LLM_${macro})
    target_sources(kernels PRIVATE isa/${name}.cpp)
    set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_FLAGS "${flags}")
  endif()
endfunction()

# AMX and AVX-512 BF16 share the AVX-512 kernels' file, where only their intrinsics use them.
function(add_extensions)
  get_source_file_property(flags isa/avx512_vnni.cpp COMPILE_FLAGS)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    string(APPEND flags " -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16")
  endif()
  set(CMAKE_REQUIRED_FLAGS "${flags}")
  check_cxx_source_compiles(
    "#include <immintrin.h>\nint main(int, char** data) { _tile_loadd(0, data, 64); }"
    compiles_extensions)
  if(compiles_avx512_vnni AND compiles_extensions)
    target_compile_definitions(kernels PUBLIC XPU_LLM_EXTENSIONS)
    set_source_files_properties(isa/avx512_vnni.cpp PROPERTIES COMPILE_FLAGS "${flags}")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_isa(avx2 "-mavx2 -mfma -mf16c" "/arch:AVX2")
  add_isa(avx_vnni "-mavx2 -mfma -mf16c -mavxvnni" "/arch:AVX2")
  add_isa(avx512_vnni "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c"
          "/arch:AVX512")
  add_extensions()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$" AND NOT WIN32)
  add_isa(neon_dot "-march=armv8.2-a+dotprod" "")
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(kernels PRIVATE OpenMP::OpenMP_CXX)
endif()

if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC aligns the stack to only 16 bytes there, and still spills wider vectors with aligned moves.
  target_compile_options(kernels PRIVATE -Wa,-muse-unaligned-vector-move)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  # In C++17 mode, MSVC conforms on templates, generic lambdas and variadic macros only if it is
  # asked to. The many instances of the kernels can also pass its limit on an object's sections.
  target_compile_options(kernels PRIVATE /permissive- /Zc:lambda /Zc:preprocessor /bigobj)
elseif(NOT MSVC)
  # The language extensions of GCC and Clang would not compile on Windows.
  target_compile_options(kernels PRIVATE -Wpedantic)
  # Scratch memory is reused as several types. No kernel reads errno or the exception flags, and
  # saying so lets the compiler vectorize loops that select between floats.
  target_compile_options(kernels PRIVATE -fno-strict-aliasing -fno-math-errno -fno-trapping-math)
  target_compile_options(kernels PUBLIC -Wall -Wextra $<$<BOOL:${XPU_LLM_WERROR}>:-Werror>)
endif()
