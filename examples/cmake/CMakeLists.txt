# Another MLIR project that uses an installed mod-mlir: cmake -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(uses-mod LANGUAGES C CXX)

find_package(ModMLIR 0.1 REQUIRED)
add_executable(count-routes count-routes.cpp)
target_link_libraries(count-routes PRIVATE ModMLIR::ModCompiler)

add_executable(my-opt my-opt.cpp)
target_link_libraries(my-opt PRIVATE ModMLIR::ModDialect)
