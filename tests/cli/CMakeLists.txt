sfi_test_program(print_serve_settings SOURCES print_serve_settings.cc
                 LIBRARIES sfi_cli nlohmann_json::nlohmann_json spdlog::spdlog)
