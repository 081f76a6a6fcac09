# Compiler settings that every target shares.
option(SFI_BUILD_TESTS "Build the tests and benchmarks" ON)
option(SFI_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

find_program(SFI_CCACHE ccache)
if(SFI_CCACHE)
  foreach(language IN ITEMS CXX CUDA)
    set(CMAKE_${language}_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${SFI_CCACHE}")
  endforeach()
endif()

add_library(sfi_options INTERFACE)
target_include_directories(sfi_options INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_options(sfi_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SFI_WARNINGS_AS_ERRORS}>>:-Werror>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${SFI_WARNINGS_AS_ERRORS}>>:--Werror=all-warnings>")
target_link_options(sfi_options INTERFACE "LINKER:--as-needed")
