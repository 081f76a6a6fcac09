sfi_test(eval_test SOURCES agent_tasks_test.cc eval_test.cc LIBRARIES sfi_eval nlohmann_json::nlohmann_json)
