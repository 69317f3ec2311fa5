cmake_minimum_required(VERSION 3.25)
project(paramd_worker LANGUAGES CXX)

find_package(paramd 0.1 REQUIRED)
add_executable(worker worker.cc)
target_link_libraries(worker PRIVATE paramd::client)
