sfi_test(parse_test
  SOURCES
    gemma_call_test.cc glm_call_test.cc harmony_parser_test.cc history_test.cc mistral_call_test.cc
    reply_parser_test.cc
  LIBRARIES sfi_parse)
