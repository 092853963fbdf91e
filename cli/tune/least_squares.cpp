#include "tune/least_squares.hpp"

#include <algorithm>
#include <numeric>

namespace braid::tune {
namespace {

using Matrix = std::vector<Vector>;

constexpr int kMostSteps = 100;
constexpr double kDifference = 1e-5;
constexpr double kLeastDamping = 1e-9;
constexpr double kMostDamping = 1e4;
/// The search ends after a step that lowers the sum of squares by less than this fraction.
constexpr double kLeastGain = 1e-6;

double dot(const Vector& left, const Vector& right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
}

/// Solves (matrix + damping * I) x = right by Gauss-Jordan elimination. The damped matrix is positive definite, so no
/// pivoting is needed.
Vector solveDamped(Matrix matrix, Vector right, double damping) {
  const size_t size = right.size();
  for (size_t i = 0; i < size; ++i) matrix[i][i] += damping;
  for (size_t pivot = 0; pivot < size; ++pivot) {
    for (size_t row = 0; row < size; ++row) {
      if (row == pivot) continue;
      const double factor = matrix[row][pivot] / matrix[pivot][pivot];
      for (size_t column = pivot; column < size; ++column) matrix[row][column] -= factor * matrix[pivot][column];
      right[row] -= factor * right[pivot];
    }
  }
  for (size_t i = 0; i < size; ++i) right[i] /= matrix[i][i];
  return right;
}

}  // namespace

double sumOfSquares(const Vector& values) { return dot(values, values); }

Vector leastSquares(const std::function<Vector(const Vector&)>& residuals, Vector start, const Vector& least,
                    const Vector& most) {
  const size_t size = start.size();
  Vector at = std::move(start);
  double damping = 1e-2;
  for (int step = 0; step < kMostSteps; ++step) {
    const Vector here = residuals(at);
    Matrix slopes(size);
    Vector gradient(size);
    for (size_t i = 0; i < size; ++i) {
      Vector moved = at;
      moved[i] += kDifference;
      slopes[i] = residuals(moved);
      for (size_t k = 0; k < here.size(); ++k) slopes[i][k] = (slopes[i][k] - here[k]) / kDifference;
      // Freeze a variable that is pressed against its bound, or the step of the others would count on its moving.
      const bool isHeld = dot(slopes[i], here) > 0 ? at[i] <= least[i] : at[i] >= most[i];
      if (isHeld) std::ranges::fill(slopes[i], 0);
      gradient[i] = dot(slopes[i], here);
    }
    Matrix curvature(size, Vector(size));
    for (size_t i = 0; i < size; ++i) {
      for (size_t j = 0; j <= i; ++j) curvature[i][j] = curvature[j][i] = dot(slopes[i], slopes[j]);
    }

    const double before = sumOfSquares(here);
    double after = before;
    while (!(after < before)) {
      if (damping > kMostDamping) return at;
      Vector next = solveDamped(curvature, gradient, damping);
      for (size_t i = 0; i < size; ++i) next[i] = std::clamp(at[i] - next[i], least[i], most[i]);
      after = sumOfSquares(residuals(next));
      if (after < before) at = std::move(next);
      damping = after < before ? std::max(damping / 4, kLeastDamping) : damping * 4;
    }
    if (before - after < kLeastGain * before) break;
  }
  return at;
}

}  // namespace braid::tune
