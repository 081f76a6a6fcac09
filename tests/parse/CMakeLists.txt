sfi_test(parse_test SOURCES reply_parser_test.cc LIBRARIES sfi_parse)
