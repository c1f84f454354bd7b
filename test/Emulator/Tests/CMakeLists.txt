find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

add_executable(emulator-tests
  BulkCopyTest.cpp
  CounterTest.cpp
  DriverTest.cpp
  FaultTest.cpp
  Harness.cpp
  HopperTest.cpp
  InstructionTest.cpp
  MbarrierTest.cpp
  PipelineTest.cpp
  RaceTest.cpp
  WgmmaTest.cpp)
target_link_libraries(emulator-tests PRIVATE cuda-emulator GTest::gtest_main Threads::Threads)
# Optimising the tests would take longer than running them.
target_compile_options(emulator-tests PRIVATE -O0 -ffp-contract=off)
target_precompile_headers(emulator-tests PRIVATE <gtest/gtest.h>)
set_target_properties(emulator-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
# An RPATH, unlike a RUNPATH, wins over a real driver in LD_LIBRARY_PATH.
target_link_options(emulator-tests PRIVATE LINKER:--disable-new-dtags)

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(ptx ${CMAKE_CURRENT_BINARY_DIR}/Expressions.ptx)
  add_custom_command(OUTPUT ${ptx}
    COMMAND ${CMAKE_CXX_COMPILER} --target=nvptx64-nvidia-cuda -march=sm_80
      -Xclang -target-feature -Xclang +ptx80 -std=c++20 -O3 -ffp-contract=off
      -S ${CMAKE_CURRENT_SOURCE_DIR}/Expressions.cpp -o ${ptx}
    DEPENDS Expressions.cpp Expressions.h)
  target_sources(emulator-tests PRIVATE CompiledTest.cpp Expressions.cpp ${ptx})
  set_source_files_properties(CompiledTest.cpp PROPERTIES COMPILE_DEFINITIONS EXPRESSIONS_PTX="${ptx}")
endif()

add_test(NAME emulator COMMAND emulator-tests --gtest_brief=1)
set_tests_properties(emulator PROPERTIES ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)

find_path(MOD_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(MOD_CUDA_INCLUDE)
  add_test(NAME emulator-matches-cuda-header
    COMMAND ${CMAKE_COMMAND} -DHEADER=${CMAKE_CURRENT_SOURCE_DIR}/../DriverApi.h
      -DCUDA_INCLUDE=${MOD_CUDA_INCLUDE} -DCOMPILER=${CMAKE_CXX_COMPILER}
      -P ${CMAKE_CURRENT_SOURCE_DIR}/MatchesCudaHeader.cmake)
endif()

find_package(Python3 COMPONENTS Interpreter)
if(Python3_Interpreter_FOUND)
  execute_process(COMMAND ${Python3_EXECUTABLE} -c "import numpy, pytest"
    RESULT_VARIABLE missing OUTPUT_QUIET ERROR_QUIET)
  if(NOT missing)
    add_test(NAME emulator-calibration
      COMMAND ${Python3_EXECUTABLE} -B -m pytest -q -rs -p no:cacheprovider
        ${CMAKE_CURRENT_SOURCE_DIR}/../calibration)
    set_tests_properties(emulator-calibration PROPERTIES
      ENVIRONMENT MOD_EMULATOR_LIBRARY=$<TARGET_FILE:cuda-emulator>
      ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)
  endif()
endif()
