# The PTX emulator, a stand-in libcuda.so.1. See docs/emulator.md.

add_library(cuda-emulator SHARED
  Driver/ContextApi.cpp
  Driver/Device.cpp
  Driver/MemoryApi.cpp
  Driver/ModuleApi.cpp
  Driver/StreamApi.cpp
  Driver/TensorMapApi.cpp
  Machine/Block.cpp
  Machine/Counters.cpp
  Machine/GlobalMemory.cpp
  Machine/Mbarrier.cpp
  Machine/Ordering.cpp
  Machine/Products.cpp
  Machine/Request.cpp
  Machine/SharedMemory.cpp
  Ops/BitOps.cpp
  Ops/BulkCopyOps.cpp
  Ops/ControlOps.cpp
  Ops/ConvertOps.cpp
  Ops/FloatOps.cpp
  Ops/IntegerOps.cpp
  Ops/MatrixOps.cpp
  Ops/MbarrierOps.cpp
  Ops/MemoryOps.cpp
  Ops/MoveOps.cpp
  Ops/Ops.cpp
  Ops/WarpgroupOps.cpp
  Ptx/Kernel.cpp
  Ptx/Lexer.cpp
  Ptx/Parser.cpp
  Ptx/Statement.cpp
  Ptx/Types.cpp)
set_target_properties(cuda-emulator PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/emulator
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(cuda-emulator PUBLIC cxx_std_20)
target_include_directories(cuda-emulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
# PTX says where a product is rounded, so the host compiler must not fuse.
target_compile_options(cuda-emulator PRIVATE
  -O2 -fexceptions -ffp-contract=off -fno-math-errno)
target_precompile_headers(cuda-emulator PRIVATE
  <algorithm> <array> <cmath> <functional> <map> <memory> <optional> <string>
  <unordered_map> <vector>)
# Like the real driver, it stays loaded after dlclose.
target_link_options(cuda-emulator PRIVATE LINKER:-z,nodelete)

include(CheckCXXSourceRuns)
check_cxx_source_runs(
  "int main() { return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }"
  MOD_EMULATOR_HOST_HAS_AVX2)
if(MOD_EMULATOR_HOST_HAS_AVX2)
  target_compile_options(cuda-emulator PRIVATE -mavx2 -mfma)
endif()

add_subdirectory(Tests)
