// Runs a TorchScript model without Python: each line of numbers on standard input is one row.
// Usage: serve LIBRARY MODEL
#include <dlfcn.h>
#include <torch/script.h>

#include <iomanip>
#include <iostream>
#include <iterator>
#include <limits>
#include <sstream>

namespace {

void serve(const char* model_path) {
  torch::jit::Module model = torch::jit::load(model_path);
  const c10::InferenceMode inference;
  std::cout << std::setprecision(std::numeric_limits<float>::max_digits10);
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream numbers(line);
    const std::vector<float> row(std::istream_iterator<float>(numbers), {});
    const at::Tensor y = model.forward({at::tensor(row).unsqueeze(0)}).toTensor().flatten();
    for (int64_t i = 0; i < y.numel(); ++i) std::cout << (i > 0 ? " " : "") << y[i].item<float>();
    std::cout << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: serve LIBRARY MODEL\n";
    return 2;
  }
  // Loading the library registers the operators, which the model must find when it loads.
  if (dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::cerr << dlerror() << '\n';
    return 1;
  }
  try {
    serve(argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
