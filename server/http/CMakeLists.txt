find_package(Boost 1.81 CONFIG REQUIRED)

sfi_library(sfi_http SOURCES http_server.cc routes.cc PUBLIC sfi_core PRIVATE Boost::headers Threads::Threads)
