sfi_library(sfi_kv SOURCES kv_cache.cc page_pool.cc PUBLIC sfi_common absl::node_hash_map)
