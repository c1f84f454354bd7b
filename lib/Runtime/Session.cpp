//===- Session.cpp - Checking and sizing a run ----------------------------===//

#include "Session.h"

#include <algorithm>
#include <utility>

using namespace mod::runtime;

static std::string getName(int64_t dtype) {
  static constexpr const char *names[] = {
      "",     "f32", "u8",  "i8", "", "i16", "i32", "i64", "",
      "bool", "f16", "f64", "",   "", "",    "",    "bf16"};
  bool known = 0 <= dtype && dtype < std::ssize(names) && *names[dtype];
  return known ? names[dtype] : "type " + std::to_string(dtype);
}

template <typename Range, typename Print>
static std::string printShape(const Range &dims, Print print) {
  std::string text;
  for (const auto &dim : dims)
    text += (text.empty() ? "" : ", ") + print(dim);
  return "[" + text + "]";
}

static std::string printShape(const mod_tensor &tensor) {
  return printShape(
      std::span(tensor.shape, tensor.shape ? std::max(tensor.rank, 0) : 0),
      [](int64_t size) { return std::to_string(size); });
}

void mod::runtime::checkType(const char *role, const Tensor &expected,
                             const mod_tensor &found) {
  if (found.dtype != expected.dtype)
    fail(MOD_INVALID_ARGUMENT, role, " '", expected.name, "': expected ",
         getName(expected.dtype), ", got ", getName(found.dtype));
  if (found.rank != std::ssize(expected.shape) ||
      (found.rank && !found.shape) ||
      std::any_of(found.shape, found.shape + found.rank,
                  [](int64_t size) { return size < 0; }))
    fail(MOD_INVALID_ARGUMENT, role, " '", expected.name, "': expected shape ",
         printShape(expected.shape, [](auto &dim) { return dim.text; }),
         ", got ", printShape(found));
}

static int64_t apply(Size::Op op, int64_t a, int64_t b) {
  int64_t result = 0;
  if ((op == Size::Add && __builtin_add_overflow(a, b, &result)) ||
      (op == Size::Mul && __builtin_mul_overflow(a, b, &result)))
    fail(MOD_INVALID_ARGUMENT, "the inputs are too large");
  if (op == Size::Min || op == Size::Max)
    return op == Size::Min ? std::min(a, b) : std::max(a, b);
  if ((op == Size::FloorDiv || op == Size::Mod) && b > 0) {
    int64_t quotient = a / b - (a % b < 0);
    return op == Size::Mod ? a - quotient * b : quotient;
  }
  return result;
}

Session::Session(const Model &model, int threads)
    : program(model.program), executor(model.device->createExecutor(threads)) {}

void Session::setEntry(std::string_view name) {
  auto found = std::ranges::find(program.entries, name, &Entry::name);
  if (found == program.entries.end())
    fail(MOD_INVALID_ARGUMENT, "the library has no entry '", std::string(name),
         "'");
  if (!program.decoding.caches.empty() && found != program.entries.begin())
    fail(MOD_INVALID_ARGUMENT, "the entry '", std::string(name),
         "' takes the session's caches; use mod_session_append");
  entry = chosen = &*found;
  setProfiling(isProfiling);
}

void Session::checkShape(const char *role, const Tensor &expected,
                         const mod_tensor &found) const {
  auto getSize = [&](const NamedSize &dim) { return sizes[dim.size]; };
  if (std::ranges::equal(expected.shape, std::span(found.shape, found.rank), {},
                         getSize))
    return;
  auto print = [&](const NamedSize &dim) {
    std::string value = std::to_string(getSize(dim));
    return value == dim.text ? value : dim.text + " = " + value;
  };
  fail(MOD_INVALID_ARGUMENT, role, " '", expected.name, "': expected shape ",
       printShape(expected.shape, print), ", got ", printShape(found));
}

void Session::pickBranch(const mod_tensor *inputs) {
  const Entry *other = chosen + 1;
  if (other == std::to_address(program.entries.end()) || other->condition < 0)
    return;
  const Tensor &port = other->inputs[other->condition];
  const mod_tensor &flag = inputs[other->condition];
  if (!flag.data || flag.memory != MOD_HOST ||
      std::count(flag.shape, flag.shape + flag.rank, 0))
    fail(MOD_INVALID_ARGUMENT, "input '", port.name,
         "': expected one value in host memory, as it picks the graph to run");
  const Entry *wanted = *static_cast<const char *>(flag.data) ? other : chosen;
  if (std::exchange(entry, wanted) != wanted)
    setProfiling(isProfiling);
}

void Session::bind(const mod_tensor *inputs) {
  if (entry != chosen && entry->condition < 0) {
    entry = chosen;
    setProfiling(isProfiling);
  }
  if (!inputs && !entry->inputs.empty())
    fail(MOD_INVALID_ARGUMENT, "the inputs are null");
  for (size_t i = 0; i < entry->inputs.size(); ++i)
    checkType("input", entry->inputs[i], inputs[i]);
  pickBranch(inputs);
  sizes.resize(entry->sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    auto [op, a, b] = entry->sizes[i];
    sizes[i] = op == Size::Constant ? a
               : op == Size::Input  ? inputs[a].shape[b]
                                    : apply(op, sizes[a], sizes[b]);
  }
  for (size_t i = 0; i < entry->inputs.size(); ++i)
    checkShape("input", entry->inputs[i], inputs[i]);
  for (const NamedSize &assumption : entry->assumptions) {
    if (sizes[assumption.size] >= 0)
      continue;
    std::string shapes;
    for (size_t i = 0; i < entry->inputs.size(); ++i)
      shapes += (i ? ", '" : "'") + entry->inputs[i].name + "' " +
                printShape(inputs[i]);
    fail(MOD_INVALID_ARGUMENT, "the model needs ", assumption.text,
         ", but got ", shapes);
  }
}

void Session::getOutputShape(const mod_tensor *inputs, size_t output,
                             int64_t *shape) {
  if (output >= entry->outputs.size())
    fail(MOD_INVALID_ARGUMENT, "the model has no output ", output);
  bind(inputs);
  for (const NamedSize &dim : entry->outputs[output].shape)
    *shape++ = sizes[dim.size];
}

void mod::runtime::checkData(const char *role, const Tensor &expected,
                             const mod_tensor &found) {
  if (!found.data && !std::count(found.shape, found.shape + found.rank, 0))
    fail(MOD_INVALID_ARGUMENT, role, " '", expected.name,
         "': its data is null");
}

void Session::run(const mod_tensor *inputs, const mod_tensor *outputs) {
  bind(inputs);
  if (!outputs && !entry->outputs.empty())
    fail(MOD_INVALID_ARGUMENT, "the outputs are null");
  for (size_t i = 0; i < entry->inputs.size(); ++i)
    checkData("input", entry->inputs[i], inputs[i]);
  for (size_t i = 0; i < entry->outputs.size(); ++i) {
    checkType("output", entry->outputs[i], outputs[i]);
    checkShape("output", entry->outputs[i], outputs[i]);
    checkData("output", entry->outputs[i], outputs[i]);
  }
  checkStatus(executor->run({*entry,
                             sizes,
                             {inputs, entry->inputs.size()},
                             {outputs, entry->outputs.size()},
                             profile}));
}

namespace {
/// Stands another entry in for the one that the caller chose.
struct Substitution {
  Substitution(const Entry *&chosen, const Entry &other)
      : chosen(chosen), own(std::exchange(chosen, &other)) {}
  Substitution(const Substitution &) = delete;
  ~Substitution() { chosen = own; }
  const Entry *&chosen, *own;
};
} // namespace

void Session::run(const Entry &other, const mod_tensor *inputs,
                  const mod_tensor *outputs) {
  Substitution substitution(chosen, other);
  run(inputs, outputs);
}

std::span<const int64_t> Session::findSizes(const Entry &other,
                                            const mod_tensor *inputs) {
  Substitution substitution(chosen, other);
  bind(inputs);
  return sizes;
}

void Session::tune(const mod_tensor *inputs, const mod_tensor *outputs) {
  synchronize(); // This refuses a stream that is capturing.
  run(inputs, outputs);
  synchronize();
  executor->tune({*entry,
                  sizes,
                  {inputs, entry->inputs.size()},
                  {outputs, entry->outputs.size()},
                  {}});
}

void Session::checkStatus(uint64_t status) const {
  if (!status)
    return;
  constexpr int checkBits = 64 - faultIndexBits;
  fail(MOD_INVALID_ARGUMENT, "index ",
       int64_t(status << checkBits) >> checkBits, " ",
       program.checks[(status >> faultIndexBits) - 1]);
}

void Session::setProfiling(bool enabled) {
  profile.clear();
  isProfiling = enabled;
  if (enabled)
    for (const Launch &launch : entry->launches)
      profile.push_back(
          {program.kernels[launch.kernel].c_str(), launch.label.c_str(), 0, 0});
}
