// Orders a kernel's instructions for reconvergence: reverse postorder.

#include "Ptx/Kernel.h"

#include <algorithm>

using namespace emu;

void emu::rankInstructions(Kernel &kernel) {
  std::vector<Instruction> &code = kernel.code;
  std::vector<bool> visited(code.size());
  std::vector<uint32_t> path = {0};
  visited[0] = true;
  auto rank = static_cast<uint32_t>(code.size());
  while (!path.empty()) {
    uint32_t pc = path.back();
    Instruction &in = code[pc];
    bool leaves = in.flow == Flow::Branch || in.flow == Flow::Exit;
    uint32_t next = leaves && in.guard == zeroRow ? pc : pc + 1;
    uint32_t taken = in.flow == Flow::Branch ? in.target : pc;
    // Visiting the later successor first ranks a loop's exit after its body.
    uint32_t successor = std::max(next, taken);
    if (visited[successor])
      successor = std::min(next, taken);
    if (visited[successor]) {
      in.rank = --rank;
      path.pop_back();
    } else {
      visited[successor] = true;
      path.push_back(successor);
    }
  }
}
