sfi_library(sfi_parse
  SOURCES argument_stream.cc call_syntax.cc json_input.cc reply_parser.cc
  PUBLIC sfi_common nlohmann_json::nlohmann_json)
