# A wheel's SYCL launchers: one for each major version of libsycl. Intel keeps a later runtime
# compatible with what was built against an earlier one, so each is built against the oldest.
set(sycl_majors 8 9)
set(sycl_runtimes 2025.1.1 2026.0.0)

# These are two versions of one package, so they cannot be requirements of the build.
function(fetch_sycl_runtime version folder)
  if(EXISTS "${folder}/whole")
    return()
  endif()
  message(STATUS "Downloading intel-sycl-rt ${version}")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --disable-pip-version-check --retries=1
            --no-deps --only-binary=:all: --dest "${folder}" "intel-sycl-rt==${version}"
    RESULT_VARIABLE status)
  if(status EQUAL 0)
    file(GLOB wheel "${folder}/*.whl")
    if(WIN32)
      set(library sycl.lib)
    else()
      set(library libsycl.so)
    endif()
    file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${folder}"
         PATTERNS "*/include/*" "*/lib/${library}")
    file(REMOVE "${wheel}")
    file(TOUCH "${folder}/whole")
  endif()
endfunction()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -I "${PROJECT_SOURCE_DIR}/src/xpu_llm/backends/sycl/sources.py"
  OUTPUT_VARIABLE digest OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

foreach(major version IN ZIP_LISTS sycl_majors sycl_runtimes)
  set(folder "${PROJECT_BINARY_DIR}/sycl${major}-${version}")
  fetch_sycl_runtime(${version} "${folder}")
  if(NOT EXISTS "${folder}/whole")
    set(problem "pip could not download intel-sycl-rt ${version}")
    if(NOT XPU_LLM_LAUNCHERS STREQUAL "AUTO")
      message(FATAL_ERROR "${problem}. XPU_LLM_LAUNCHERS=OFF builds a wheel without launchers.")
    endif()
    message(WARNING "${problem}. On SYCL ${major}, the first run will need a C++ compiler.")
    continue()
  endif()

  set(root "${folder}/intel_sycl_rt-${version}.data/data")
  set(launcher launcher${major})
  add_library(${launcher} MODULE csrc/sycl/launcher/exports.cpp)
  set_target_properties(
    ${launcher} PROPERTIES PREFIX "" OUTPUT_NAME "sycl${major}-${digest}" SKIP_BUILD_RPATH ON)
  target_include_directories(${launcher} PRIVATE csrc)
  target_include_directories(${launcher} SYSTEM PRIVATE "${root}/include")
  target_compile_definitions(${launcher} PRIVATE SYCL_DISABLE_FSYCL_SYCLHPP_WARNING)
  if(WIN32)
    # The 2025.1 wheel has headers in both folders.
    target_include_directories(${launcher} SYSTEM PRIVATE "${root}/Library/include")
    target_link_libraries(${launcher} PRIVATE "${root}/Library/lib/sycl.lib")
    # runtime.py says why.
    target_compile_definitions(${launcher} PRIVATE _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
    target_compile_options(
      ${launcher} PRIVATE /permissive- /Zc:__cplusplus /Zc:lambda /Zc:preprocessor /bigobj)
  else()
    target_link_libraries(${launcher} PRIVATE "${root}/lib/libsycl.so")
  endif()
  install(TARGETS ${launcher} LIBRARY DESTINATION xpu_llm/backends/sycl/prebuilt)
endforeach()
