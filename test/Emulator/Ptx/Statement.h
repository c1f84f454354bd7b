// One parsed instruction, as its decoder sees it. A decoder takes the modifiers
// and operands that it understands; anything left over rejects the module.

#ifndef MOD_EMULATOR_PTX_STATEMENT_H
#define MOD_EMULATOR_PTX_STATEMENT_H

#include "Ptx/Kernel.h"
#include "Ptx/Lexer.h"

#include <span>
#include <unordered_map>

namespace emu {

struct Operand {
  enum Kind : uint8_t {
    Register,
    Special,
    Sink,
    Integer,
    /// `value` holds a float's bits, or a double's if `bits` is 64.
    Float,
    /// The address of a variable in `space`: `row` plus `value`.
    Variable,
    Label,
    /// `[elements[0] + value]`, or `[elements[0], {x, y}]`
    Memory,
    /// `{a, b}`
    Vector,
    /// `a|b`
    Pair,
  };

  Kind kind = Register;
  uint8_t bits = 0;
  bool negated = false;
  Space space = Space::Generic;
  RowId row = zeroRow;
  Bits value = 0;
  std::string_view name = {};
  std::vector<Operand> elements = {};
};

/// Gives each distinct immediate of a kernel one row.
class ConstantPool {
public:
  explicit ConstantPool(Kernel &kernel) : kernel(kernel) {}
  RowId rowOf(Bits value);

private:
  Kernel &kernel;
  std::unordered_map<Bits, RowId> rows;
};

/// Whether a register may be wider than the instruction's type, as it may for
/// ld, st and cvt.
enum class Width : uint8_t { Exact, AtLeast };

/// Lists of modifiers and types are words separated by spaces.
class Statement {
public:
  Statement(std::string_view spelling, std::vector<Operand> operands,
            Kernel &kernel, ConstantPool &constants);

  std::string_view opcode;
  Instruction in;
  /// Where a branch goes; the parser resolves it.
  std::string_view label;

  /// Takes the first remaining modifier that is among `choices`, if any.
  bool take(std::string_view choices) { return takeOneOf(choices) >= 0; }
  /// The same, but returns its position in `choices`, or -1.
  int takeOneOf(std::string_view choices);
  unsigned needOneOf(std::string_view choices);
  /// Takes the first remaining type, which must be one of `choices`.
  Type takeType(std::string_view choices);
  /// The same, and makes it the instruction's type.
  Type takeMainType(std::string_view choices);
  bool hasFloatType() const;
  /// Takes a state space among `choices`, and makes it the instruction's.
  /// Without one, that is `Generic`.
  Space takeSpace(std::string_view choices);

  bool hasOperand() const { return cursor < operands.size(); }
  size_t operandsLeft() const { return operands.size() - cursor; }
  const Operand &peek() const;

  // Each of these consumes one operand, and appends its rows to `in.rows`.
  void dest(Type type, Width width = Width::Exact);
  void source(Type type, Width width = Width::Exact);
  void destVector(Type type, size_t count, Width width = Width::Exact);
  void sourceVector(Type type, size_t count, Width width = Width::Exact);
  /// A 32-bit source that, if it is an immediate, is at most `largest`.
  void boundedSource(Bits largest);
  /// `d` or `d|p`; always appends two rows.
  void destAndPredicate(Type type);
  /// `p` or `!p`; returns true for the latter.
  bool negatablePredicate();
  /// A destination and `sources` sources, all of the instruction's type.
  void uniformOperands(unsigned sources);

  void constant(Bits value) { in.rows.push_back(constants.rowOf(value)); }
  Bits immediate();
  Address address(Space space);
  /// An address that must lie in shared memory, even if it is given as generic.
  Address sharedAddress(bool isGeneric);
  /// `[map, {x, y}]`; appends the rows of the coordinates.
  Address tensorAddress(size_t rank);
  void branchTarget();

  /// Records that the instruction accesses `in.space` in units of `bytes`.
  void noteAccess(unsigned bytes);
  void notePartialSynchronisation() { kernel.synchronisesInParts = true; }
  void noteProducts() {
    kernel.hasProducts = kernel.synchronisesInParts = true;
  }
  bool hasTarget(Target target) const { return kernel.target >= target; }
  void needTarget(Target target) const;
  void require(bool condition, std::string_view expectation) const;
  /// Rejects the module, naming the instruction.
  template <typename... Parts>
  [[noreturn]] void refuse(const Parts &...parts) const {
    reject("'", spelling, "': ", parts...);
  }
  void finish() const;

private:
  const Operand &next();
  /// A single element needs no braces.
  std::span<const Operand> nextVector(size_t count);
  Address addressOf(const Operand &memory, Space space) const;
  void addDest(const Operand &operand, Type type, Width width);
  void addSource(const Operand &operand, Type type, Width width);
  void checkWidth(const Operand &operand, Type type, Width width) const;

  std::string_view spelling;
  std::vector<std::string_view> modifiers;
  std::vector<Operand> operands;
  size_t cursor = 0;
  Kernel &kernel;
  ConstantPool &constants;
};

/// Returns the position of `word` among the words of `list`, or -1.
int findWord(std::string_view list, std::string_view word);

} // namespace emu

#endif // MOD_EMULATOR_PTX_STATEMENT_H
