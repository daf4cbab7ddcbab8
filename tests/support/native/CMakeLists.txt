cmake_minimum_required(VERSION 3.18)
project(op_server LANGUAGES CXX)

add_subdirectory(../../../csrc/cpu kernels)
add_executable(op_server op_server.cpp)
target_link_libraries(op_server PRIVATE kernels)

function(emulate isa header)
  string(TOUPPER ${isa} macro)
  target_compile_definitions(op_server PRIVATE EMULATES_${macro})
  set_source_files_properties(
    ../../../csrc/cpu/isa/${isa}.cpp TARGET_DIRECTORY kernels
    PROPERTIES COMPILE_FLAGS "-mavx2 -mfma -mf16c -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/${header}")
endfunction()

if(compiles_avx_vnni AND NOT WIN32)
  emulate(avx_vnni emulated_vnni.h)
  emulate(avx512_vnni emulated_avx512.h)
endif()
