// A stack of small eigenproblems in one launch: checks, reduction by b, scaling, Householder
// reduction, implicit QL, order and phase. It is held equal to `anyeig._dense.solve.solve`.
// A graded matrix without b is made diagonal beforehand, by Jacobi's method.
//
// A block is one warp, which divides into teams. Each team keeps one matrix in shared memory, and
// each member owns some of its rows or columns. Every barrier is reached by the whole warp, and no
// team's arithmetic depends on another's.
//
// kernel.py defines REAL, IS_COMPLEX, ORDER, TEAM_SIZE and the core's constants, such as a LIMIT_
// for each field of `Limits`. There is no #include, so NVRTC needs no CUDA toolkit.

using Real = REAL;
constexpr int N = ORDER;
constexpr int TEAMS = 32 / TEAM_SIZE;
constexpr int PITCH = N | 1;  // odd, so that a column lies in as many banks as a row
constexpr unsigned WARP = 0xffffffffu;
constexpr int SWEEPS_PER_VALUE = 30;  // LAPACK's limit
// Matrices are scaled to this power of two. Even in float32, sums of squares then stay finite,
// and a bulge of eps^4 times the matrix keeps a square that is a normal number.
constexpr int WORKING_EXPONENT = 50;

// Scalars

struct Complex {
    Real re, im;
    Complex() = default;
    __device__ Complex(Real re, Real im = 0) : re(re), im(im) {}
};

__device__ inline Complex operator+(Complex x, Complex y) { return {x.re + y.re, x.im + y.im}; }
__device__ inline Complex operator-(Complex x, Complex y) { return {x.re - y.re, x.im - y.im}; }
__device__ inline Complex operator*(Complex x, Real y) { return {x.re * y, x.im * y}; }
__device__ inline Complex operator*(Complex x, Complex y) {
    return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}

#if IS_COMPLEX
using Scalar = Complex;
__device__ inline Real real(Scalar x) { return x.re; }
__device__ inline Real imag(Scalar x) { return x.im; }
__device__ inline Scalar conj(Scalar x) { return {x.re, -x.im}; }
__device__ inline Real abs_squared(Scalar x) { return x.re * x.re + x.im * x.im; }
__device__ inline Real modulus(Scalar x) { return hypot(x.re, x.im); }
#else
using Scalar = Real;
__device__ inline Real real(Scalar x) { return x; }
__device__ inline Real imag(Scalar) { return 0; }
__device__ inline Scalar conj(Scalar x) { return x; }
__device__ inline Real abs_squared(Scalar x) { return x * x; }
__device__ inline Real modulus(Scalar x) { return fabs(x); }
#endif

// Teams

// The arrays of a warp's teams are interleaved, which gives each team its own banks.
template <class T>
struct Line {
    T* first;
    __device__ T& operator[](int i) const { return first[i * TEAMS]; }
};

struct Grid {
    Scalar* first;
    __device__ Line<Scalar> operator[](int i) const { return {first + i * PITCH * TEAMS}; }
};

__device__ inline int team() { return threadIdx.x % TEAMS; }
__device__ inline int member() { return threadIdx.x / TEAMS; }

#define FOR_OWN(i, stop) for (int i = member(); i < (stop); i += TEAM_SIZE)

__device__ inline bool any_in_team(bool holds) {
    constexpr unsigned first_team = WARP / (WARP >> (32 - TEAMS));  // one bit in every TEAMS
    return __ballot_sync(WARP, holds) & (first_team << team());
}

__device__ inline Real largest(Line<Real> x) {
    Real result = x[0];
    for (int i = 1; i < N; ++i) result = fmax(result, x[i]);
    return result;
}

// Steps. Each ends with a barrier, so the next may read what any member wrote.

// Real rows come first. No step mixes the rows of zeros that follow, so these become the ghosts.
struct Layout {
    Line<unsigned char> places;  // of each row, in the caller's matrix
    int order;                   // the number of real rows

    __device__ Scalar entry(const Scalar* source, int i, int j) const {
        return i < order && j < order ? source[places[i] * N + places[j]] : Scalar(0);
    }
};

__device__ inline Layout lay_out(const bool* mask, Line<unsigned char> places) {
    int order = 0;
    for (int i = 0; i < N; ++i) order += !mask || mask[i];
    for (int i = 0, rows = 0, ghosts = order; member() == 0 && i < N; ++i) {
        places[!mask || mask[i] ? rows++ : ghosts++] = i;
    }
    __syncwarp();
    return {places, order};
}

// Copy a matrix, or its Hermitian part.
__device__ inline void load(const Scalar* source, Layout layout, bool hermitian, Grid a) {
    FOR_OWN(j, N) {
        for (int i = 0; i < N; ++i) {
            const Scalar x = layout.entry(source, i, j);
            const Scalar mirror = hermitian ? conj(layout.entry(source, j, i)) : x;
            a[i][j] = x + (mirror * Real(0.5) - x * Real(0.5));
        }
    }
    __syncwarp();
}

// Return whether a matrix is finite, and leave the size of each column in `sizes`.
__device__ inline bool measure_columns(Grid a, Line<Real> sizes) {
    bool finite = true;
    FOR_OWN(j, N) {
        Real size = 0;
        for (int i = 0; i < N; ++i) {
            const Scalar x = a[i][j];
            size = fmax(size, fmax(fabs(real(x)), fabs(imag(x))));
            finite &= isfinite(real(x)) && isfinite(imag(x));
        }
        sizes[j] = size;
    }
    __syncwarp();
    return !any_in_team(!finite);
}

// Scale exactly to the working size, or to zero unless finite. Return the exponent of the factor.
__device__ inline int normalize(Grid a, Line<Real> sizes, bool finite) {
    int exponent;
    frexp(finite ? largest(sizes) : Real(0), &exponent);
    exponent = WORKING_EXPONENT - exponent;
    // The factor itself can overflow.
    const Real half = ldexp(Real(1), exponent / 2), rest = ldexp(Real(1), exponent - exponent / 2);
    FOR_OWN(j, N) {
        for (int i = 0; i < N; ++i) a[i][j] = finite ? a[i][j] * half * rest : Scalar(0);
    }
    __syncwarp();
    return exponent;
}

// Find the largest modulus in row i and column i together, for each i.
__device__ inline void measure_rows(Grid a, Line<Real> rows) {
    FOR_OWN(i, N) {
        Real square = 0;
        for (int j = 0; j < N; ++j) {
            square = fmax(square, fmax(abs_squared(a[i][j]), abs_squared(a[j][i])));
        }
        rows[i] = sqrt(square);
    }
    __syncwarp();
}

// Take the Hermitian part. Return whether an entry is off by the core's `is_plain`; the caller
// judges such matrices.
__device__ inline bool symmetrize(Grid a, Line<Real> rows, int exponent) {
    const Real size = largest(rows), tolerance = LIMIT_ROW_TOLERANCE, noise = LIMIT_NOISE;
    const Real step = fmin(tolerance * size, ldexp(Real(LIMIT_GRADCHECK_STEP), exponent));
    bool asymmetric = false;
    FOR_OWN(i, N) {
        for (int j = 0; j <= i; ++j) {
            const Scalar skew = conj(a[j][i]) - a[i][j], mean = a[i][j] + skew * Real(0.5);
            const Real allowed = tolerance * fmin(rows[i], rows[j]) + noise * size + step;
            asymmetric |= abs_squared(skew) > allowed * allowed;
            a[i][j] = mean;
            a[j][i] = conj(mean);
        }
    }
    __syncwarp();
    return any_in_team(asymmetric);
}

struct Verdict {
    bool finite, asymmetric;
    int exponent;
};

// Check a matrix, and leave its Hermitian part at the working size, with its `measure_rows`.
__device__ inline Verdict clean(Grid a, Line<Real> rows) {
    const bool finite = measure_columns(a, rows);
    const int exponent = normalize(a, rows, finite);
    measure_rows(a, rows);
    return {finite, symmetrize(a, rows, exponent), exponent};
}

// Write W, the inverse of U in b = U^H U, to global memory, since shared memory has no room for it.
// Return whether every pivot is positive.
__device__ inline bool factorize(Grid b, int order, Line<Real> roots, Scalar* w) {
    bool definite = true;
    for (int k = 0; k < N; ++k) {
        Real pivot = k < order ? real(b[k][k]) : 1;
        for (int i = 0; i < k; ++i) pivot -= abs_squared(b[i][k]);
        definite &= pivot > 0;
        const Real inverse = 1 / sqrt(pivot);
        FOR_OWN(j, N) {
            if (j == k) roots[k] = inverse;
            if (j <= k) continue;
            Scalar sum = b[k][j];
            for (int i = 0; i < k; ++i) sum = sum - conj(b[i][k]) * b[i][j];
            b[k][j] = sum * inverse;
        }
        __syncwarp();
    }
    FOR_OWN(j, N) {
        for (int i = N - 1; i >= 0; --i) {
            Scalar sum = Scalar(i == j);
            for (int k = i + 1; k <= j; ++k) sum = sum - b[i][k] * w[k * N + j];
            w[i * N + j] = sum * roots[i];
        }
    }
    __syncwarp();
    return definite;
}

// Tell whether some max(weights[i], least) (b^-1)[i][i] is not below a limit.
__device__ inline bool exceeds(const Scalar* w, Line<Real> weights, Real least, Real limit) {
    bool found = false;
    FOR_OWN(i, N) {
        const Real root = weights[i] > 0 ? sqrt(fmax(weights[i], least)) : 0;
        Real condition = 0;
        for (int j = 0; j < N; ++j) condition += abs_squared(w[i * N + j] * root);
        found |= !(condition < limit);
    }
    return any_in_team(found);
}

// Replace A by A W.
__device__ inline void multiply_right(Grid a, const Scalar* w, Line<Scalar> y) {
    for (int i = 0; i < N; ++i) {
        FOR_OWN(j, N) {
            Scalar sum = 0;
            for (int k = 0; k < N; ++k) sum = sum + a[i][k] * w[k * N + j];
            y[j] = sum;
        }
        __syncwarp();
        FOR_OWN(j, N) a[i][j] = y[j];
        __syncwarp();
    }
}

// Replace A by W A, or by W^H A.
__device__ inline void multiply_left(const Scalar* w, bool adjoint, Grid a, Line<Scalar> y) {
    for (int j = 0; j < N; ++j) {
        FOR_OWN(i, N) {
            Scalar sum = 0;
            for (int k = 0; k < N; ++k) {
                sum = sum + (adjoint ? conj(w[k * N + i]) : w[i * N + k]) * a[k][j];
            }
            y[i] = sum;
        }
        __syncwarp();
        FOR_OWN(i, N) a[i][j] = y[i];
        __syncwarp();
    }
}

__device__ inline bool is_small_row(Real diagonal, Real row, Real size, Real& scale) {
    scale = fmax(diagonal, row * (row / size));
    return row > 0 && scale < size / Real(LIMIT_GRADING);
}

// Count the small rows of `anyeig._dense.grading`, in units that give b a unit diagonal.
__device__ inline int count_small_rows(Grid a, Line<Real> weights, Line<Real> rows) {
    const auto unit = [&](int i) { return weights[i] > 0 ? 1 / sqrt(weights[i]) : Real(1); };
    const auto scaled = [&](int i, int j) { return modulus(a[i][j]) * unit(i) * unit(j); };
    FOR_OWN(i, N) {
        rows[i] = 0;
        for (int j = 0; j < N; ++j) rows[i] = fmax(rows[i], scaled(i, j));
    }
    __syncwarp();
    int count = 0;
    Real size = largest(rows), scale;
    for (int i = 0; i < N; ++i) count += is_small_row(scaled(i, i), rows[i], size, scale);
    __syncwarp();
    return count;
}

// Apply the core's `is_graded` to a spectrum of this radius.
__device__ inline bool loses_values(Line<Real> d, int order, Real radius, int small_rows) {
    int zeros = 0, small = 0;
    for (int i = 0; i < order; ++i) {
        zeros += fabs(d[i]) < Real(ZERO_IN_EPS * EPSILON) * radius;
        small += fabs(d[i]) < radius / Real(LIMIT_SPREAD);
    }
    return small > 0 && small_rows > 0 && !(zeros > 2 * small_rows && small == zeros);
}

// Find the row scales of `anyeig._dense.grading`, and return whether the matrix is graded.
__device__ inline bool measure_grading(Grid a, Line<Real> rows, Line<Real> scales) {
    const Real size = largest(rows);
    bool graded = false;
    FOR_OWN(i, N) graded |= is_small_row(fabs(real(a[i][i])), rows[i], size, scales[i]);
    __syncwarp();
    return any_in_team(graded);
}

// Find in each row the largest entry left of the diagonal that is not negligible beside its two
// diagonal ones. Return the row of the largest of all, or 0 if there is none.
__device__ inline int find_pivot(Grid a, bool active, Line<Real> squares, Line<Real> columns) {
    FOR_OWN(i, N) {
        squares[i] = columns[i] = 0;
        for (int j = 0; active && j < i; ++j) {
            const Real square = abs_squared(a[i][j]);
            const Real noise = Real(EPSILON * EPSILON) * fabs(real(a[i][i]) * real(a[j][j]));
            if (square > fmax(squares[i], noise + Real(SMALLEST_NORMAL))) {
                squares[i] = square, columns[i] = j;
            }
        }
    }
    __syncwarp();
    int row = 0;
    for (int i = 1; i < N; ++i) row = squares[i] > squares[row] ? i : row;
    return row;
}

__device__ inline void turn(Scalar& x, Scalar& y, Real c, Scalar s) {
    const Scalar old = x;
    x = old * c - conj(s) * y;
    y = y * c + s * old;
}

// Make a graded matrix diagonal by Jacobi's rotations, which keep each eigenvalue to its own scale.
// Shared memory has no room for the vectors, so they gather in `v`, unless that is null. Return
// whether it is doubtful: indefinite, with a value far below the rows that were mixed into it.
__device__ inline bool jacobi(
    Grid a, bool graded, Scalar* v, Line<Real> scales, Line<Real> squares, Line<Real> columns
) {
    FOR_OWN(i, graded && v ? N : 0) {
        for (int j = 0; j < N; ++j) v[i * N + j] = Scalar(i == j);
    }
    bool active = graded;
    for (int step = 0; step < SWEEPS_PER_VALUE * N * N && __ballot_sync(WARP, active); ++step) {
        const int q = find_pivot(a, active, squares, columns), p = int(columns[q]);
        const Real first = real(a[p][p]), second = real(a[q][q]), half_gap = (second - first) / 2;
        const Real root = half_gap + copysign(sqrt(half_gap * half_gap + squares[q]), half_gap);
        const Real shift = squares[q] / root, c = 1 / sqrt(1 + shift / root);
        const Scalar s = a[p][q] * (c / root);
        active = q > 0;
        __syncwarp();
        FOR_OWN(k, active ? N : 0) {
            if (v) turn(v[k * N + p], v[k * N + q], c, s);
            if (k == p || k == q) continue;
            turn(a[k][p], a[k][q], c, s);
            a[p][k] = conj(a[k][p]), a[q][k] = conj(a[k][q]);
        }
        if (active && member() == 0) {
            a[p][p] = first - shift, a[q][q] = second + shift, a[p][q] = a[q][p] = 0;
            const Real mixed = abs_squared(s) * (scales[q] - scales[p]);
            scales[p] = fmax(scales[p] + mixed, fabs(shift));
            scales[q] = fmax(scales[q] - mixed, fabs(shift));
        }
        __syncwarp();
    }
    bool positive = false, negative = false, swamped = false;
    for (int i = 0; i < N; ++i) {
        const Real value = real(a[i][i]), least = scales[i] / Real(LIMIT_SPREAD);
        positive |= value > least, negative |= value < -least, swamped |= fabs(value) < least;
    }
    FOR_OWN(i, graded ? N : 0) {
        for (int j = 0; j < N; ++j) {
            if (j != i) a[i][j] = 0;
        }
    }
    __syncwarp();
    return active || (graded && swamped && positive && negative);
}

// Reduce to real (d, e), from the last row, where the reduction by an ill-conditioned b puts the
// large entries. Reflector k is I - tau[k] u u^H, and row k keeps its u.
__device__ inline void tridiagonalize(
    Grid a, Real negligible, Line<Real> d, Line<Real> e, Line<Scalar> tau, Line<Scalar> y
) {
    for (int k = N - 1; k > 0; --k) {
        const Scalar alpha = a[k - 1][k];
        Real rest = imag(alpha) * imag(alpha);
        for (int i = 0; i < k - 1; ++i) rest += abs_squared(a[i][k]);
        Real beta = real(alpha);
        Scalar t = 0, factor = 0;
        if (rest > negligible * negligible) {
            beta = -copysign(sqrt(rest + beta * beta), beta);
            const Scalar shifted = alpha - beta;
            t = shifted * (-1 / beta);
            factor = conj(shifted) * (1 / abs_squared(shifted));
        }
        const Line<Scalar> u = a[k];
        FOR_OWN(i, k) u[i] = i == k - 1 ? Scalar(1) : a[i][k] * factor;
        if (member() == 0) tau[k] = t, e[k - 1] = beta;
        __syncwarp();

        FOR_OWN(i, k) {
            Scalar sum = 0;
            for (int j = 0; j < k; ++j) sum = sum + a[i][j] * u[j];
            y[i] = sum;
        }
        __syncwarp();

        // A becomes A - q u^H - u q^H, with q = t y - overlap u.
        Real overlap = 0;
        for (int i = 0; i < k; ++i) overlap += real(conj(u[i]) * y[i]);
        overlap *= abs_squared(t) / 2;
        __syncwarp();
        FOR_OWN(i, k) y[i] = t * y[i] - u[i] * overlap;
        __syncwarp();
        FOR_OWN(i, k) {
            const Scalar u_i = u[i], q_i = y[i];
            for (int j = 0; j < k; ++j) a[i][j] = a[i][j] - q_i * conj(u[j]) - u_i * conj(y[j]);
        }
        __syncwarp();
    }
    FOR_OWN(i, N) d[i] = real(a[i][i]);
    __syncwarp();
}

// Overwrite the reflectors by their product, which grows by a row and a column at each step.
__device__ inline void accumulate_reflectors(Grid z, Line<Scalar> tau) {
    for (int k = 1; k <= N; ++k) {
        FOR_OWN(j, k) z[j][k - 1] = z[k - 1][j] = Scalar(j == k - 1);
        __syncwarp();
        if (k == N) return;
        const Line<Scalar> u = z[k];
        FOR_OWN(j, k) {
            Scalar weight = 0;
            for (int i = 0; i < k; ++i) weight = weight + conj(u[i]) * z[i][j];
            weight = weight * tau[k];
            for (int i = 0; i < k; ++i) z[i][j] = z[i][j] - u[i] * weight;
        }
        __syncwarp();
    }
}

struct Span {
    int lo, hi;
};

// Return the first rows, from `lo` on, that are still coupled; hi == lo if there are none.
__device__ inline Span coupled_rows(Line<Real> d, Line<Real> e, int lo, Real negligible) {
    int hi = lo;
    for (; hi < N - 1; ++hi) {
        const Real noise = Real(EPSILON / 2) * (fabs(d[hi]) + fabs(d[hi + 1])) + negligible;
        if (fabs(e[hi]) > noise) continue;
        if (hi > lo) break;
        ++lo;
    }
    return {lo, hi};
}

// Chase a bulge from row hi up to row lo, with Wilkinson's shift, and log the rotations.
__device__ inline void ql_sweep(
    Line<Real> d, Line<Real> e, Span span, Line<Real> cosines, Line<Real> sines
) {
    const Real half_gap = (d[span.lo + 1] - d[span.lo]) / 2, pull = e[span.lo] * e[span.lo];
    const Real root = half_gap + copysign(sqrt(half_gap * half_gap + pull), half_gap);
    Real below = d[span.hi], x = below - (d[span.lo] - pull / root), c = 1, s = 1;
    for (int k = span.hi - 1; k >= span.lo; --k) {
        const Real bulge = s * e[k], coupling = c * e[k], square = x * x + bulge * bulge;
        const bool turns = square > Real(SMALLEST_NORMAL);
        const Real length = turns ? sqrt(square) : x, inverse = 1 / length;
        cosines[k] = c = turns ? x * inverse : 1;
        sines[k] = s = turns ? bulge * inverse : 0;
        const Real mixed = (d[k] - below) * s + 2 * c * coupling;
        e[k + 1] = length;
        d[k + 1] = below + s * mixed;
        below = d[k] - s * mixed;
        x = c * mixed - coupling;
    }
    d[span.lo] = below, e[span.lo] = x, e[span.hi] = 0;
}

__device__ inline void rotate_vectors(Grid z, Span span, Line<Real> cosines, Line<Real> sines) {
    FOR_OWN(i, N) {
        Scalar right = z[i][span.hi];
        for (int k = span.hi - 1; k >= span.lo; --k) {
            const Scalar left = z[i][k];
            z[i][k + 1] = right * cosines[k] + left * sines[k];
            right = left * cosines[k] - right * sines[k];
        }
        z[i][span.lo] = right;
    }
}

// Turn d into the eigenvalues, and z with it. Return whether that converged. The recurrence is
// serial, so one member runs it, beside those of the other teams.
__device__ inline bool diagonalize(
    Line<Real> d, Line<Real> e, Real negligible, Grid z, bool vectors,
    Line<Real> cosines, Line<Real> sines, Span& shared_span
) {
    Span span = {0, 0};
    for (int sweep = 0; sweep < SWEEPS_PER_VALUE * N; ++sweep) {
        if (member() == 0) {
            shared_span = span = coupled_rows(d, e, span.lo, negligible);
            if (span.lo < span.hi) ql_sweep(d, e, span, cosines, sines);
        }
        __syncwarp();
        span = shared_span;
        if (vectors) rotate_vectors(z, span, cosines, sines);
        __syncwarp();
        if (!__ballot_sync(WARP, span.lo < span.hi)) break;
    }
    return span.lo == span.hi;
}

// Return the place of d[j] in ascending order. A ghost keeps its own.
__device__ inline int rank_of(Line<Real> d, int order, int j) {
    int rank = 0;
    for (int i = 0; i < order; ++i) rank += d[i] < d[j] || (d[i] == d[j] && i < j);
    return j < order ? rank : j;
}

// Write column j under the rule of `anyeig._dense.phase`, times `poison`.
__device__ inline void store_vector(Grid z, Layout layout, int j, Real poison, Scalar* column) {
    Real tied = 0;
    for (int i = 0; i < N; ++i) tied = fmax(tied, modulus(z[i][j]));
    tied *= Real(TIE_RATIO);
    int pivot = 0;
    while (pivot < N - 1 && modulus(z[pivot][j]) < tied) ++pivot;
    const Real height = modulus(z[pivot][j]) * poison;
    const Scalar phase = IS_COMPLEX ? conj(z[pivot][j]) * (1 / height)
                                    : Scalar(copysign(Real(1), real(z[pivot][j])) * poison);
    for (int i = 0; i < N; ++i) {
        column[layout.places[i] * N] = i == pivot ? Scalar(height) : z[i][j] * phase;
    }
}

// `kernel.CudaJob` has the same fields. The arrays are contiguous.
struct CudaJob {
    const Scalar *a, *b, *basis;  // the last two may be null; `basis` is an inverse factor of b
    const bool* mask;             // or null
    Scalar* factors;              // with b, room for a matrix for each team
    Real* w;
    Scalar* v;  // null if only values are wanted
    signed char* status;
    long long a_step, b_step, basis_step, mask_step;  // 0 for an operand that all problems share
    long long count;
    bool checks_symmetry, triangular, keeps_inexact;
};

__device__ inline int worse(int status, bool failed, int other) {
    return failed && other > status ? other : status;
}

// What the reduction by b leaves for judging the spectrum.
struct Pencil {
    int status, small_rows;
    Real a_size, b_size;
};

// Write the inverse factor of b to `w`, and leave W^H A W in `c`.
__device__ inline Pencil reduce(
    const CudaJob& job, long long index, Layout layout, Scalar* w, Grid c,
    Line<Real> rows, Line<Real> weights, Line<Scalar> y
) {
    const Scalar *a = job.a + index * job.a_step, *b = job.b + index * job.b_step;
    int status = STATUS_OK;
    FOR_OWN(i, N) weights[i] = real(layout.entry(b, i, i));
    if (job.basis) {
        FOR_OWN(j, N) {
            for (int i = 0; i < N; ++i) {
                const Scalar ghost = Scalar(i == j && i >= layout.order);
                w[i * N + j] = layout.entry(job.basis + index * job.basis_step, i, j) + ghost;
            }
        }
    } else {
        load(b, layout, false, c);
        const Verdict verdict = clean(c, rows);
        status = worse(status, !verdict.finite, STATUS_B_NOT_FINITE);
        status = worse(status, verdict.asymmetric && job.checks_symmetry, STATUS_B_NOT_HERMITIAN);
        load(b, layout, true, c);  // at the working size, a graded b could underflow
        status = worse(status, !factorize(c, layout.order, rows, w), STATUS_B_NOT_DEFINITE);
        status = worse(status, exceeds(w, weights, 0, LIMIT_SINGULAR), STATUS_B_NOT_DEFINITE);
    }
    load(a, layout, false, c);
    const Verdict verdict = clean(c, rows);
    status = worse(status, !verdict.finite, STATUS_A_NOT_FINITE);
    status = worse(status, verdict.asymmetric && job.checks_symmetry, STATUS_A_NOT_HERMITIAN);
    const Real a_size = ldexp(largest(rows), -verdict.exponent), b_size = largest(weights);
    // Cholesky's factor does not mind the scale of each row; Lowdin's does.
    const bool grows = exceeds(w, weights, job.triangular ? 0 : b_size, LIMIT_GROWTH);

    load(a, layout, true, c);
    const int small_rows = count_small_rows(c, weights, rows);
    multiply_left(w, true, c, y);
    multiply_right(c, w, y);
    return {worse(status, grows, STATUS_ILL_CONDITIONED), small_rows, a_size, b_size};
}

extern "C" __global__ void __launch_bounds__(32) solve(CudaJob job) {
    __shared__ Scalar matrices[N * PITCH * TEAMS], scalars[2][N * TEAMS];
    __shared__ Real reals[4][N * TEAMS];
    __shared__ Span spans[TEAMS];
    __shared__ unsigned char places[N * TEAMS];
    const Grid a = {matrices + team()};
    const Line<Scalar> tau = {scalars[0] + team()}, y = {scalars[1] + team()};
    const Line<Real> d = {reals[0] + team()}, e = {reals[1] + team()};
    const Line<Real> cosines = {reals[2] + team()}, sines = {reals[3] + team()};

    // Teams past the end repeat the last matrix, because the barriers need them.
    const long long own = (long long)blockIdx.x * TEAMS + team();
    const long long index = own < job.count ? own : job.count - 1;
    const bool* const mask = job.mask ? job.mask + index * job.mask_step : nullptr;
    const Layout layout = lay_out(mask, {places + team()});
    Scalar* const factor = job.b ? job.factors + own * N * N : nullptr;
    Pencil pencil = {STATUS_OK};
    if (factor) {
        pencil = reduce(job, index, layout, factor, a, d, e, y);
    } else {
        load(job.a + index * job.a_step, layout, false, a);
    }
    const auto [finite, asymmetric, exponent] = clean(a, d);
    int status = worse(pencil.status, !finite, factor ? STATUS_OVERFLOW : STATUS_A_NOT_FINITE);
    status = worse(status, asymmetric && job.checks_symmetry && !factor, STATUS_A_NOT_HERMITIAN);

    const bool graded = measure_grading(a, d, e) && own < job.count && !factor;
    Scalar* const turned = graded && job.v ? job.v + own * N * N : nullptr;
    status = worse(status, jacobi(a, graded, turned, e, cosines, sines), STATUS_ILL_CONDITIONED);

    const Real negligible = ldexp(Real(EPSILON * EPSILON), WORKING_EXPONENT - 1);
    tridiagonalize(a, negligible, d, e, tau, y);
    if (job.v) accumulate_reflectors(a, tau);
    const bool converged = diagonalize(d, e, negligible, a, job.v, cosines, sines, spans[team()]);
    status = worse(status, !converged, STATUS_NO_CONVERGENCE);

    FOR_OWN(i, turned ? N : 0) {
        for (int j = 0; j < N; ++j) a[i][j] = turned[i * N + j];
    }
    __syncwarp();
    if (factor && job.v) multiply_left(factor, false, a, y);
    if (own >= job.count) return;

    Real radius = 0;
    for (int j = 0; j < N; ++j) radius = fmax(radius, fabs(d[j]));
    const Real true_radius = ldexp(radius, -exponent);
    status = worse(status, !isfinite(true_radius), STATUS_OVERFLOW);
    if (factor) {
        const bool swamped = true_radius / Real(LIMIT_GROWTH) * pencil.b_size > pencil.a_size;
        const bool lost = loses_values(d, layout.order, radius, pencil.small_rows);
        status = worse(status, swamped || lost, STATUS_ILL_CONDITIONED);
    }
    if (member() == 0) job.status[own] = status;
    const bool kept = status <= (job.keeps_inexact ? STATUS_ILL_CONDITIONED : STATUS_OK);
    const Real poison = kept ? Real(1) : Real(nan(""));
    FOR_OWN(j, N) {
        const int rank = kept ? rank_of(d, layout.order, j) : j;
        job.w[own * N + rank] = ldexp(d[j], -exponent) * poison;
        if (job.v) store_vector(a, layout, j, poison, job.v + own * N * N + rank);
    }
}
