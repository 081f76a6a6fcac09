sfi_library(sfi_base
  SOURCES host_resources.cc lazy_memory.cc
  PUBLIC absl::cord absl::status absl::statusor absl::strings absl::str_format)
