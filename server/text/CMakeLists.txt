find_package(ICU REQUIRED COMPONENTS uc)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)

sfi_library(sfi_text
  SOURCES
    boundary_tokens.cc call_ids.cc chat_files.cc chat_messages.cc chat_template.cc detokenizer.cc gemma_chat.cc
    harmony_chat.cc history_shapes.cc past_calls.cc segment_cache.cc stop_strings.cc text_util.cc tokenizer.cc
    traced_text.cc utf8.cc
    bpe/added_tokens.cc bpe/model.cc bpe/nfc.cc bpe/pipeline.cc bpe/regex.cc bpe/tokenizer_json.cc
    jinja/builtins.cc jinja/evaluator.cc jinja/expression_parser.cc jinja/filters.cc jinja/format.cc
    jinja/functions.cc jinja/html_filters.cc jinja/interpolation.cc jinja/json.cc jinja/lexer.cc jinja/links.cc
    jinja/methods.cc jinja/operators.cc jinja/parser.cc jinja/pretty_print.cc jinja/python_strings.cc
    jinja/string_methods.cc jinja/tests.cc jinja/text_filters.cc jinja/value.cc jinja/word_wrap.cc
  PUBLIC sfi_common nlohmann_json::nlohmann_json
  PRIVATE sfi_parse absl::flat_hash_map ICU::uc PkgConfig::PCRE2)
