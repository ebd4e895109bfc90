#pragma once

#include "ops/registration.h"

namespace fakelowp::ops {

void add_convolution_gradient(torch::Library& library, const char* schema);

}  // namespace fakelowp::ops
