# -ffp-contract and --fmad keep multiplies and adds apart, so that CPUs and GPUs round alike.
set(cxx_flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off -fno-trapping-math
              -fno-semantic-interposition)
set(cuda_flags --expt-relaxed-constexpr --fmad=false -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # GCC clears small structs with "rep stos", whose start-up is a large part of a small CPU call.
  list(APPEND cxx_flags "$<$<CONFIG:Release>:-mmemset-strategy=vector_loop:256:noalign$<COMMA>libcall:-1:noalign>")
endif()
if(BRAID_WERROR)
  list(APPEND cxx_flags -Werror)
  list(APPEND cuda_flags -Werror=all-warnings)
endif()
if(BRAID_DELAYS_LINKS)
  add_compile_definitions(BRAID_DELAYS_LINKS)
endif()
if(BRAID_SANITIZE)
  list(APPEND cxx_flags -fsanitize=${BRAID_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # These checks take a third of the compiler's time, and most of what they find also trips AddressSanitizer.
  list(APPEND cxx_flags -fno-sanitize=null,object-size,vptr)
  add_link_options(-fsanitize=${BRAID_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
add_compile_definitions(BRAID_NO_CUDA_HEADERS BRAID_VERSION="${PROJECT_VERSION}" BRAID_HAS_CUDA=$<BOOL:${BRAID_HAS_CUDA}>)
