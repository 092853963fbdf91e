// Minimises a sum of squares within bounds, by Levenberg and Marquardt's method with numerical derivatives.
#pragma once

#include <functional>
#include <vector>

namespace braid::tune {

using Vector = std::vector<double>;

double sumOfSquares(const Vector& values);

/// Returns a local minimum near `start`, between `least` and `most`. `residuals` must always return the same number of
/// values.
Vector leastSquares(const std::function<Vector(const Vector&)>& residuals, Vector start, const Vector& least,
                    const Vector& most);

}  // namespace braid::tune
