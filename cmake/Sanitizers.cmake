# Instrumented builds, for scripts/sanitize and scripts/fuzz.
set(SFI_SANITIZER "" CACHE STRING "address (with UBSan), thread, fuzzer (address with libFuzzer's coverage), or empty")
if(NOT SFI_SANITIZER)
  return()
endif()

# With GCC, -Og compiles as fast as -O0. NDEBUG stays on, as it is in Debian's Abseil and Protobuf.
set(address -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
if(SFI_SANITIZER STREQUAL "address")
  set(compile ${address} -D_GLIBCXX_ASSERTIONS -Og)
  # As shared libraries the two do not share their settings, and UBSan ignores log_path.
  set(link ${address} -static-libasan -static-libubsan)
elseif(SFI_SANITIZER STREQUAL "thread")
  set(compile -fsanitize=thread -Og)
  set(link -fsanitize=thread)
elseif(SFI_SANITIZER STREQUAL "fuzzer")
  set(compile ${address} -fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION -O1)
  set(link ${address})
else()
  message(FATAL_ERROR "SFI_SANITIZER is '${SFI_SANITIZER}'; it can be address, thread, fuzzer or empty")
endif()

# Instrumentation brings false warnings, so warnings are left to the plain build. Generated code is compiled as it is
# there, and so is xgrammar, which does not link sfi_options.
list(APPEND compile -g1 -fno-omit-frame-pointer -w)
# Checks of locals keep the SIMD kernels' vectors out of registers, which makes a model 35 times as slow.
set(is_simd "$<STREQUAL:$<TARGET_PROPERTY:NAME>,sfi_kernels_cpu>")
list(APPEND compile
  "$<${is_simd}:-O2$<SEMICOLON>-fno-sanitize=undefined$<SEMICOLON>-fno-sanitize-address-use-after-scope>")
target_compile_options(sfi_options INTERFACE "$<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:NAME>,sfi_proto>>:${compile}>")
# Where the kernel randomizes 32 bits of an address, a relocatable program can land on the sanitizer's own memory.
target_link_options(sfi_options INTERFACE ${link} -no-pie)
