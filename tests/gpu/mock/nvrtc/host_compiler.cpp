#include "nvrtc/host_compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <regex>
#include <vector>

#include "device/paths.h"
#include "device/report.h"

namespace mock {
namespace {

using Command = std::vector<std::string>;

std::string read_file(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw CompileError("cannot read " + path);
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

std::string host_source(const std::string& file_name, const std::string& cuda_source) {
  // The first group is the element type, and the second is the name.
  const std::regex dynamic_array(R"(extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w ]+?)\s+(\w+)\[\];)");
  const std::regex kernel(R"(__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)\s*\()");
  const auto for_each_match = [&](const std::regex& pattern, const char* format) {
    std::string lines;
    for (std::sregex_iterator match(cuda_source.begin(), cuda_source.end(), pattern), end; match != end; ++match) {
      lines += match->format(format);
    }
    return lines;
  };
  // Unrolling puts small arrays in registers, where they need no bounds checks.
  const std::string unrolled =
      std::regex_replace(cuda_source, std::regex("#pragma unroll\n"), "#pragma GCC unroll 32\n");
  return text(read_file(build_folder() + "/prelude.h"),
              for_each_match(dynamic_array, "#define $2 (static_cast<$1*>(::mock::position.dynamic_shared))\n"),
              "#line 1 \"", file_name, "\"\n", std::regex_replace(unrolled, dynamic_array, ""), "\n",
              for_each_match(kernel, "MOCK_EXPORT_KERNEL($1)\n"));
}

Command compiler_command() {
  Command command{
      "g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-fno-plt", "-fno-math-errno", "-fno-strict-aliasing"};
  // With these, the library's zero-initialised data is only the kernels' shared memory.
  command.insert(command.end(), {"-nostartfiles", "-fvisibility=hidden", "-fno-gnu-unique"});
  // Like NVRTC, the compiler then fuses multiplications with additions.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    command.insert(command.end(), {"-mavx2", "-mfma"});
  }
  // Conversions to and from f16 are then instructions, where they would be calls to a library that is not linked.
  if (__builtin_cpu_supports("f16c")) command.push_back("-mf16c");
  // Each access then calls a check that the prelude defines, in place of the sanitizers' own libraries.
  command.insert(command.end(), {"-fsanitize=kernel-address,alignment", "-fno-sanitize-recover=alignment",
                                 "--param=asan-instrumentation-with-call-threshold=0", "-nodefaultlibs"});
  return command;
}

// Whether the command succeeded. Its output goes to `log_path`.
bool run_command(const Command& command, const std::string& log_path) {
  std::vector<char*> words;
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log_path.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0644);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child;
  const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) throw CompileError("the mock GPU compiles kernels with " + command[0] + ", which cannot be started");
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return false;
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace

std::string compile_for_host(const std::string& file_name, const std::string& cuda_source) {
  const std::string source = host_source(file_name, cuda_source);
  Command command = compiler_command();
  std::string inputs = source;
  for (const std::string& word : command) inputs += word;
  const std::string folder = build_folder() + "/compiled";
  const std::string stem = std::filesystem::path(file_name).stem();
  const std::string library = text(folder, "/", stem, "-", std::hex, std::hash<std::string>{}(inputs), ".so");
  if (std::filesystem::exists(library)) return library;

  // Each thread works in a folder of its own, and moves the whole library into place.
  const std::string scratch = text(folder, "/scratch-", gettid());
  std::filesystem::create_directories(scratch);
  std::ofstream(scratch + "/kernel.cpp") << source;
  command.insert(command.end(), {scratch + "/kernel.cpp", "-o", scratch + "/kernel.so", "-Wl,--no-undefined",
                                 build_folder() + "/lib/libcuda.so.1", "-lm", "-lc"});
  const bool has_compiled = run_command(command, scratch + "/log");
  const std::string log = read_file(scratch + "/log");
  if (has_compiled) std::filesystem::rename(scratch + "/kernel.so", library);
  std::filesystem::remove_all(scratch);
  if (!has_compiled) throw CompileError(log);
  return library;
}

}  // namespace mock
