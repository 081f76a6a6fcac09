set(SFI_PYTHON python3 CACHE STRING "A Python interpreter with pip, which downloads the sources that Debian lacks")

# download_from_pypi(RESULT FOLDER REQUIREMENT name==version SHA256 hash FORMAT pip-flag PATTERNS paths...)
# Unpacks those paths of a package into a folder that all builds share, and sets RESULT to it.
function(download_from_pypi result name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "REQUIREMENT;SHA256;FORMAT" "PATTERNS")
  if(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
    set(folder "$ENV{XDG_CACHE_HOME}/sfi/${name}")
  else()
    set(folder "$ENV{HOME}/.cache/sfi/${name}")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)

  file(LOCK "${folder}.lock" GUARD FUNCTION)
  if(EXISTS "${folder}/complete")
    return()
  endif()
  message(STATUS "Downloading ${name}")
  file(REMOVE_RECURSE "${folder}")
  file(WRITE "${folder}/requirement.txt" "${arg_REQUIREMENT} --hash=sha256:${arg_SHA256}\n")
  execute_process(
    COMMAND "${SFI_PYTHON}" -m pip download --quiet --no-deps ${arg_FORMAT} --require-hashes
            -r "${folder}/requirement.txt" -d "${folder}"
    COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB archive "${folder}/*.whl" "${folder}/*.tar.gz")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${folder}" PATTERNS ${arg_PATTERNS})
  file(REMOVE "${archive}")
  file(TOUCH "${folder}/complete")
endfunction()
