cmake_minimum_required(VERSION 3.18)
project(shardwise LANGUAGES CXX)

option(SHARDWISE_MODULE "Build the Python module" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_executable(compare_kernels EXCLUDE_FROM_ALL tests/native/compare_kernels.cpp csrc/dispatch.cpp)
set(users compare_kernels)

if(SHARDWISE_MODULE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  find_package(Threads REQUIRED)
  nanobind_add_module(_native NOMINSIZE
    csrc/counter.cpp csrc/dispatch.cpp csrc/experts.cpp csrc/module.cpp csrc/program_experts.cpp csrc/program.cpp
    csrc/program_adapters.cpp
    csrc/program_attention.cpp csrc/program_eager.cpp csrc/program_indexer.cpp csrc/program_latent.cpp
    csrc/program_linear.cpp csrc/program_state.cpp csrc/program_recurrence.cpp csrc/program_step.cpp
    csrc/shared_group.cpp csrc/team.cpp csrc/program_rows.cpp csrc/logit_scanner.cpp
    csrc/links.cpp csrc/network_group.cpp
    csrc/bind_groups.cpp csrc/bind_matrices.cpp csrc/bind_sampling.cpp csrc/bind_team.cpp)
  target_compile_options(_native PRIVATE -Wall -Wextra)
  target_link_libraries(_native PRIVATE Threads::Threads)
  install(TARGETS _native LIBRARY DESTINATION shardwise)
  list(APPEND users _native)

  # The hosts of a cluster compare this digest, which shows a module that was not rebuilt after an update.
  file(GLOB_RECURSE sources csrc/*.cpp csrc/*.h)
  set(digest "")
  foreach(source ${sources} ${CMAKE_CURRENT_LIST_FILE})
    file(SHA256 ${source} of_source)
    string(SHA256 digest "${digest}${of_source}")
  endforeach()
  file(WRITE ${CMAKE_BINARY_DIR}/_native.sha256 ${digest})
  install(FILES ${CMAKE_BINARY_DIR}/_native.sha256 DESTINATION shardwise)
endif()

# Each kernel source is compiled once for each instruction set. Only explicit multiply-adds are
# fused, so a value has the same bits whichever tile shape computed it.
function(add_kernels name sources header)
  foreach(source ${sources})
    add_library(${name}_${source} OBJECT csrc/kernels/${source}.cpp)
    target_compile_definitions(${name}_${source} PRIVATE ISA_HEADER="${header}" ISA_TABLE=${name}_${source})
    target_compile_options(${name}_${source} PRIVATE -Wall -Wextra -ffp-contract=off ${ARGN})
    foreach(user ${users})
      target_link_libraries(${user} PRIVATE ${name}_${source})
    endforeach()
  endforeach()
endfunction()

add_kernels(portable "matrices;vectors" portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 "matrices;vectors" avx2.h -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(avx512 "matrices;vectors" avx512.h ${avx512})
  add_kernels(avx512_vnni matrices avx512.h ${avx512} -mavx512vnni)
  add_kernels(avx512_bf16 matrices avx512_bf16.h ${avx512} -mavx512vnni -mavx512bf16)

  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" ASSEMBLES_AMX)
  if(ASSEMBLES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_kernels(amx tiles avx512.h ${avx512} -mavx512vnni -Wno-unused-function -DTWIN=avx512_vnni_matrices)
    foreach(user ${users})
      target_sources(${user} PRIVATE csrc/amx.cpp)
    endforeach()
    set_source_files_properties(csrc/dispatch.cpp tests/native/compare_kernels.cpp PROPERTIES COMPILE_DEFINITIONS SHARDWISE_AMX)

    # The same tile instructions among AVX2's vectors, to test them on processors without AVX-512.
    set(users compare_kernels)
    add_kernels(avx2 tiles avx2.h -mavx2 -mfma -mf16c -Wno-unused-function -DTWIN=avx2_matrices)
    set_target_properties(avx2_tiles PROPERTIES EXCLUDE_FROM_ALL ON)
    target_sources(compare_kernels PRIVATE tests/native/amx_emulator.cpp)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon "matrices;vectors" neon.h -march=armv8.2-a+dotprod)
endif()
