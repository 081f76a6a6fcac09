# Runs at install time. Copies the shared libraries of `programs` into lib/, and their notices into licenses/.
foreach(program IN LISTS programs)
  cmake_path(GET program FILENAME name)
  # Drops the folder that held CUDA's libraries at build time.
  file(RPATH_SET FILE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/${name}" NEW_RPATH "$ORIGIN/../lib")
endforeach()

# glibc, the C++ runtime and CUDA must match the machine and its driver, so they are the machine's own.
file(GET_RUNTIME_DEPENDENCIES
  EXECUTABLES ${programs}
  RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES
    "^ld-linux"
    "^lib(c|m|mvec|dl|pthread|rt|resolv|util|anl)\\.so"
    "^lib(stdc\\+\\+|gcc_s)\\.so"
    "^lib(cuda|cudart|cublas|cublasLt|nvJitLink|nvidia-ml)\\.so")

find_program(dpkg_query dpkg-query)
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME needed_name)
  file(REAL_PATH "${library}" real_file)
  file(INSTALL "${real_file}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib" TYPE FILE RENAME "${needed_name}")

  if(dpkg_query)
    # The database may know the file under /lib or under /usr/lib.
    string(REGEX REPLACE "^/usr" "" short_path "${real_file}")
    list(APPEND database_paths "${short_path}" "/usr${short_path}")
  endif()
endforeach()

if(database_paths)
  execute_process(COMMAND "${dpkg_query}" --search ${database_paths} OUTPUT_VARIABLE owners ERROR_QUIET)
  string(REGEX REPLACE ":[^\n]*\n" ";" packages "${owners}")
  foreach(package IN LISTS packages)
    set(notice "/usr/share/doc/${package}/copyright")
    if(EXISTS "${notice}")
      file(REAL_PATH "${notice}" notice)
      file(INSTALL "${notice}" DESTINATION "${CMAKE_INSTALL_PREFIX}/licenses" TYPE FILE RENAME "${package}.txt")
    endif()
  endforeach()
endif()
