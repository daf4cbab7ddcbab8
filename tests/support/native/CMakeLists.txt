cmake_minimum_required(VERSION 3.18)
project(op_server LANGUAGES CXX)

add_subdirectory(../../../csrc/cpu kernels)
add_executable(op_server op_server.cpp)
target_link_libraries(op_server PRIVATE kernels)

if(compiles_avx_vnni AND NOT WIN32)
  target_compile_definitions(op_server PRIVATE EMULATES_AVX_VNNI)
  set_source_files_properties(
    ../../../csrc/cpu/isa/avx_vnni.cpp TARGET_DIRECTORY kernels
    PROPERTIES COMPILE_FLAGS "-mavx2 -mfma -mf16c -include ${CMAKE_CURRENT_SOURCE_DIR}/emulated_vnni.h")
endif()
