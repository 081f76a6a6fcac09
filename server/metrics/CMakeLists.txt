# Debian's CMake package also asks for the HTTP exposer's dependencies, which the core does not need.
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)

sfi_library(sfi_metrics SOURCES metrics.cc PUBLIC sfi_common PRIVATE PkgConfig::prometheus)
