# The target `xgrammar`, from its makers' source package. Its own CMake would force LTO and the Python bindings.
set(xgrammar_version 0.2.8)
download_from_pypi(xgrammar_dir xgrammar-${xgrammar_version}
  REQUIREMENT xgrammar==${xgrammar_version}
  SHA256 8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80
  FORMAT --no-binary=xgrammar
  PATTERNS */cpp */include/xgrammar */3rdparty/dlpack/include */3rdparty/picojson */LICENSE */NOTICE)
string(APPEND xgrammar_dir "/xgrammar-${xgrammar_version}")

file(GLOB_RECURSE sources "${xgrammar_dir}/cpp/*.cc")
list(FILTER sources EXCLUDE REGEX "/cpp/tvm_ffi/")

# amend(FILE OLD NEW [OLD NEW]...): compiles a copy of the file with these replacements.
function(amend name)
  file(READ "${xgrammar_dir}/cpp/${name}" text)
  math(EXPR last "${ARGC} - 1")
  foreach(old RANGE 1 ${last} 2)
    math(EXPR new "${old} + 1")
    string(FIND "${text}" "${ARGV${old}}" position)
    if(position EQUAL -1)
      message(FATAL_ERROR "xgrammar's ${name} no longer has: ${ARGV${old}}")
    endif()
    string(REPLACE "${ARGV${old}}" "${ARGV${new}}" text "${text}")
  endforeach()
  set(copy "${PROJECT_BINARY_DIR}/xgrammar/${name}")
  file(WRITE "${copy}.new" "${text}")
  file(COPY_FILE "${copy}.new" "${copy}" ONLY_IF_DIFFERENT)
  list(REMOVE_ITEM sources "${xgrammar_dir}/cpp/${name}")
  set(sources ${sources} "${copy}" PARENT_SCOPE)
endfunction()

set(gap [[json_format_ == JSONFormat::kQwenXML ? ByteString("\n") : WhitespaceExpression()]])
set(value ");\n      elements.push_back(RuleRef(value_rule_id));\n      elements.push_back(")
amend(json_schema_converter.cc
  # A string with minLength or maxLength would admit control characters, which JSON forbids.
  [[{'\r', '\r'}, {'\n', '\n'}}, true)]] "{0, 0x1f}}, true)"
  # Keywords that it ignores must be reported, so that a request can be refused for them.
  "if (!verbose) {" "if (false) {"
  # Around a value in Qwen3-Coder's XML, any whitespace but one newline would be read as part of it.
  "WhitespaceExpression()${value}WhitespaceExpression()" "${gap}${value}${gap}")
# Each unrolled repetition is a pass over the vocabulary, so a maxLength of 500 would take over 10 s to compile.
amend(grammar_functor.cc "kUnzipThreshold = 128" "kUnzipThreshold = 32")

add_library(xgrammar STATIC ${sources})
target_include_directories(xgrammar SYSTEM
  PUBLIC "${xgrammar_dir}/include" "${xgrammar_dir}/3rdparty/dlpack/include"
  PRIVATE "${xgrammar_dir}/cpp" "${xgrammar_dir}/3rdparty/picojson")
# worker/grammar/compiler_process.cc takes its errors and warnings.
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0)
target_compile_options(xgrammar PRIVATE -w -O1)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
target_link_libraries(xgrammar PRIVATE Threads::Threads)

foreach(notice IN ITEMS LICENSE NOTICE)
  install(FILES "${xgrammar_dir}/${notice}" DESTINATION licenses RENAME "xgrammar-${notice}.txt")
endforeach()
