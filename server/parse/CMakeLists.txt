sfi_library(sfi_parse
  SOURCES
    argument_stream.cc call_format.cc call_reader.cc call_syntax.cc code_quotes.cc gemma_call.cc gemma_notation.cc
    glm_call.cc harmony_call.cc harmony_header.cc harmony_parser.cc history.cc json_call.cc json_input.cc
    json_repair.cc json_text.cc mistral_call.cc reply_events.cc reply_parser.cc tool_call_parser.cc trailing_calls.cc
    xml_call.cc
  PUBLIC sfi_common nlohmann_json::nlohmann_json)
