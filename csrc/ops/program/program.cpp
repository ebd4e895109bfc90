// Runs a traced forward without Python. torch_fakelowp/program/lowering.py writes the instructions.
//
// A program is a straight line of instructions over registers. Each calls an operator or a builtin.
// It writes to none of its inputs, so if it fails anywhere, Python can simply take the call over.
#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/custom_class.h>

#include <chrono>

#include "ops/exact/mode.h"
#include "ops/program/instructions.h"
#include "ops/program/memory.h"
#include "ops/torch_threads.h"
#include "runtime/team.h"

namespace fakelowp::ops::program {
namespace {

using c10::IValue;
using Indices = std::vector<int64_t>;

// After so long, a call returns to Python, which handles Ctrl-C and then lets it go on.
constexpr std::chrono::milliseconds kTimeSlice{100};
constexpr size_t kInstructionsAhead = 4;
// ATen starts no threads for fewer elements than this.
constexpr int64_t kAtenGrain = 32768;

struct Instruction {
  Builtin builtin = {};
  std::optional<c10::OperatorHandle> op = std::nullopt;
  bool is_ours = false;
  bool may_use_aten_threads = false;
  Indices tensor_arguments = {};  // for which a number may stand
  Indices operands;               // a negative one is a constant, counted from -1 down
  Indices results;
  Indices slots;     // of the results
  Indices released;  // the registers that nothing reads afterwards
};

// Its fields are final once it has been called.
struct Program : torch::CustomClassHolder {
  explicit Program(int64_t inputs) : input_count(inputs), register_count(inputs) {
    require(inputs >= 0, "a program cannot have ", inputs, " inputs");
  }

  int64_t add_constant(IValue value) {
    constants.push_back(std::move(value));
    return -std::ssize(constants);
  }

  int64_t add_constant_list(const std::string& name, const Indices& items) {
    c10::Stack values;
    for (const int64_t item : items) values.push_back(constants.at(-1 - item));
    const Builtin builtin = find_builtin(name);
    require(builtin.arity == Builtin::kAnyNumber, name, " makes no list");
    return add_constant(builtin.run(values));
  }

  void check_registers(const Indices& indices, bool allows_constants) const {
    for (const int64_t index : indices) {
      require(index >= (allows_constants ? -std::ssize(constants) : 0) && index < register_count,
              "there is no register ", index);
    }
  }

  // Its results are the next registers, one for each slot.
  void add_instruction(const std::string& name, const std::string& overload, Indices operands,
                       Indices slots, Indices released) {
    check_registers(operands, true);
    Instruction next{.operands = std::move(operands),
                     .slots = std::move(slots),
                     .released = std::move(released)};
    for (const int64_t slot : next.slots) {
      require(slot >= kNoSlot && slot <= register_count, "there is no slot ", slot);
      next.results.push_back(register_count++);
    }
    check_registers(next.released, false);
    size_t arity = 0;
    if (name.find("::") == std::string::npos) {
      next.builtin = find_builtin(name);
      arity = next.builtin.arity;
      require(next.results.size() <= 1, name, " has only one result");
    } else {
      next.op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
      const c10::FunctionSchema& schema = next.op->schema();
      arity = schema.arguments().size();
      next.is_ours = name.starts_with("fakelowp::");
      next.may_use_aten_threads = !next.is_ours && !is_only_a_view(schema);
      for (size_t i = 0; i < arity; ++i) {
        if (schema.arguments()[i].type()->kind() == c10::TypeKind::TensorType)
          next.tensor_arguments.push_back(static_cast<int64_t>(i));
      }
    }
    require(arity == Builtin::kAnyNumber || arity == next.operands.size(), name, " takes ", arity,
            " operands");
    instructions.push_back(std::move(next));
  }

  void set_outputs(Indices tensors, Indices numbers) {
    check_registers(tensors, true);
    check_registers(numbers, true);
    tensor_outputs = std::move(tensors);
    number_outputs = std::move(numbers);
  }

  // These composites have a view's schema, and copy when they cannot be one.
  static bool is_only_a_view(const c10::FunctionSchema& schema) {
    const std::string& name = schema.name();
    return !schema.is_mutable() && !schema.returns().empty() &&
           schema.returns()[0].alias_info() != nullptr && name != "aten::to" &&
           name != "aten::contiguous" && name != "aten::reshape" && name != "aten::flatten";
  }

  int64_t input_count;
  int64_t register_count;
  std::vector<IValue> constants;
  std::vector<Instruction> instructions;
  Indices tensor_outputs;
  Indices number_outputs;
};

bool is_plain(const at::Tensor& x) {
  constexpr c10::DispatchKeySet kUsual{c10::DispatchKey::CPU, c10::DispatchKey::ADInplaceOrView,
                                       c10::DispatchKey::AutogradCPU,
                                       c10::DispatchKey::AutocastCPU};
  return kUsual.isSupersetOf(x.key_set()) && !(c10::GradMode::is_enabled() && x.requires_grad());
}

bool is_large(const IValue& x) {
  if (x.isTensorList()) return std::ranges::any_of(x.toListRef(), is_large);
  return x.isTensor() && x.toTensor().defined() && x.toTensor().numel() > kAtenGrain;
}

// A program with its weights, which are its first inputs. It starts with one guard for each. One
// thread may run it again and again while they stay as they are, and then skips those guards.
struct BoundProgram : torch::CustomClassHolder {
  BoundProgram(c10::intrusive_ptr<Program> given, const std::vector<at::Tensor>& tensors)
      : program(std::move(given)),
        weights(tensors.begin(), tensors.end()),
        are_plain(std::ranges::all_of(tensors, is_plain)) {
    require(weights.size() <= program->instructions.size(), "a weight has no guard");
  }

  c10::intrusive_ptr<Program> program;
  std::vector<IValue> weights;
  bool are_plain;
  bool has_run = false;
};

// One run of a program. Several may be under way at once.
class Call : public torch::CustomClassHolder {
 public:
  Call(c10::intrusive_ptr<BoundProgram> bound, const std::vector<at::Tensor>& tensors,
       const Indices& numbers)
      : bound_(std::move(bound)),
        program_(bound_->program.get()),
        weight_count_(std::ssize(bound_->weights)),
        next_(bound_->has_run ? weight_count_ : 0) {
    require(weight_count_ + std::ssize(tensors) + std::ssize(numbers) == program_->input_count,
            "the program takes ", program_->input_count, " inputs");
    registers_.resize(program_->register_count);
    std::ranges::copy(numbers, std::ranges::copy(tensors, registers_.begin() + weight_count_).out);
    if (!bound_->are_plain || !std::ranges::all_of(tensors, is_plain))
      failure_ = "a tensor needs a gradient, or is no plain CPU tensor";
  }

  // Whether it has ended, why it has failed if it has, and its outputs.
  std::tuple<bool, std::string, std::vector<at::Tensor>, Indices> advance() {
    std::vector<at::Tensor> tensors;
    Indices numbers;
    try {
      if (failure_.empty() && !run_one_time_slice()) return {false, "", tensors, numbers};
      if (!failure_.empty()) return {true, failure_, tensors, numbers};
      bound_->has_run = true;
      for (const int64_t index : program_->tensor_outputs)
        tensors.push_back(read(index).toTensor());
      for (const int64_t index : program_->number_outputs) numbers.push_back(read(index).toInt());
    } catch (const c10::Error& error) {
      failure_ = error.msg();
    } catch (const Error& error) {
      failure_ = error.what();
    }
    return {true, failure_, tensors, numbers};
  }

 private:
  const IValue& read(int64_t index) const {
    if (index < 0) return program_->constants[-1 - index];
    return index < weight_count_ ? bound_->weights[index] : registers_[index];
  }

  bool has_ended() const { return next_ == program_->instructions.size(); }

  // Within our parallel region, ATen would have only one thread.
  bool needs_aten_threads(const Instruction& step) const {
    return step.may_use_aten_threads &&
           std::ranges::any_of(step.operands, [&](int64_t index) { return is_large(read(index)); });
  }

  bool run_one_time_slice() {
    const at::AutoDispatchBelowADInplaceOrView without_autograd;
    const exact::InsideMode in_mode;
    const auto deadline = std::chrono::steady_clock::now() + kTimeSlice;
    const Threads threads = torch_threads();
    bool has_time = true;
    const auto run_while = [&](const auto& condition) {
      while (!has_ended() && has_time && condition(program_->instructions[next_])) {
        const Instruction& step = program_->instructions[next_++];
        run(step);
        if (step.is_ours || step.may_use_aten_threads)
          has_time = std::chrono::steady_clock::now() < deadline;
      }
    };
    while (!has_ended() && has_time) {
      run_while([](const Instruction& step) { return !step.is_ours; });
      if (has_ended() || !has_time) break;
      run_with_team(threads, [&] {
        run_while([&](const Instruction& step) { return !needs_aten_threads(step); });
      });
    }
    return has_ended();
  }

  void run(const Instruction& step) {
    // The weights have pushed the instructions out of the cache.
    if (next_ + kInstructionsAhead < program_->instructions.size()) {
      __builtin_prefetch(program_->instructions[next_ + kInstructionsAhead].operands.data());
    }
    stack_.clear();
    for (const int64_t index : step.operands) stack_.push_back(read(index));
    if (step.op) {
      call_operator(*step.op, step);
      store_results(step.results);
    } else if (IValue result = step.builtin.run(stack_); !step.results.empty()) {
      registers_[step.results[0]] = std::move(result);
    }
    for (const int64_t index : step.released) registers_[index] = IValue();
  }

  void call_operator(const c10::OperatorHandle& op, const Instruction& step) {
    for (const int64_t index : step.tensor_arguments) {
      IValue& argument = stack_[index];
      if (argument.isScalar()) argument = at::native::wrapped_scalar_tensor(argument.toScalar());
    }
    if (!step.is_ours) return op.callBoxed(stack_);
    const exact::OutsideMode outside;
    const ResultsInSlots planned(slots_, step.slots);
    op.callBoxed(stack_);
  }

  // Each tensor of a list gets a register.
  void store_results(const Indices& results) {
    size_t count = 0;
    const auto store = [&](IValue result) {
      if (count < results.size()) registers_[results[count]] = std::move(result);
      ++count;
    };
    for (IValue& result : stack_) {
      if (result.isList()) {
        for (const IValue& item : result.toListRef()) store(item);
      } else {
        store(std::move(result));
      }
    }
    require(count == results.size(), "an operator gave another number of results");
  }

  c10::intrusive_ptr<BoundProgram> bound_;
  const Program* program_;
  int64_t weight_count_;
  size_t next_;
  Slots slots_;
  std::vector<IValue> registers_;
  c10::Stack stack_;
  std::string failure_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  auto program = library.class_<Program>("_Program");
  library.class_<Call>("_Call").def("advance", &Call::advance);
  library.class_<BoundProgram>("_BoundProgram")
      .def("start", [](const c10::intrusive_ptr<BoundProgram>& self,
                       const std::vector<at::Tensor>& tensors, const Indices& numbers) {
        return c10::make_intrusive<Call>(self, tensors, numbers);
      });
  program.def(torch::init<int64_t>())
      .def("add_constant", &Program::add_constant)
      .def("add_constant_list", &Program::add_constant_list)
      .def("add_instruction", &Program::add_instruction)
      .def("set_outputs", &Program::set_outputs)
      .def("bind",
           [](const c10::intrusive_ptr<Program>& self, const std::vector<at::Tensor>& weights) {
             return c10::make_intrusive<BoundProgram>(self, weights);
           });
}

}  // namespace fakelowp::ops::program
