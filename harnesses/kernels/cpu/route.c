/* The choice of experts and their probabilities, in float64. */
#include "kernels.h"

/* NaN ranks first, so that it reaches the probabilities. */
INLINE double rank_of(double score) { return score != score ? INF : score; }

/* Keeps the best k so far in ascending id. A newcomer must beat the worst of them outright. */
static void choose(int32_t *ids, const double *scores, int64_t experts, int64_t k) {
    for (int64_t slot = 0; slot < k; slot++) ids[slot] = slot;
    for (int64_t expert = k; expert < experts; expert++) {
        int64_t worst = 0;
        for (int64_t slot = 1; slot < k; slot++)
            if (rank_of(scores[ids[slot]]) <= rank_of(scores[ids[worst]])) worst = slot;
        if (rank_of(scores[expert]) > rank_of(scores[ids[worst]])) {
            memmove(ids + worst, ids + worst + 1, (k - 1 - worst) * sizeof *ids);
            ids[k - 1] = expert;
        }
    }
}

int certify_top_experts(float *probs, int32_t *ids, const double *scores, int64_t rows,
                        int64_t experts, int64_t k, int64_t normalize, int64_t forced,
                        int64_t threads) {
    for (int64_t i = 0; forced && i < rows * k; i++)
        if (ids[i] < 0 || ids[i] >= experts) return BAD_INDEX;
#pragma omp parallel for num_threads(threads_for(rows * experts * 16, threads))
    for (int64_t row = 0; row < rows; row++) {
        const double *score = scores + row * experts;
        int32_t *chosen = ids + row * k;
        if (!forced) choose(chosen, score, experts, k);
        /* Renormalising a softmax over the chosen experts is a softmax over them alone. */
        int64_t terms = normalize ? k : experts;
        double peak = -INF, total = 0;
        for (int64_t i = 0; i < terms; i++) {
            double term = score[normalize ? chosen[i] : i];
            peak = term > peak ? term : peak;
        }
        for (int64_t i = 0; i < terms; i++) total += exp64(score[normalize ? chosen[i] : i] - peak);
        for (int64_t slot = 0; slot < k; slot++) {
            float prob = (float)(exp64(score[chosen[slot]] - peak) / total);
            narrow(probs + row * k + slot, &prob, 1, FP32);
        }
    }
    return OK;
}

static double sigmoid(double x) { return x > 0 ? 1 / (1 + exp64(-x)) : exp64(x) / (1 + exp64(x)); }

/* Leaves only the experts of the groups whose two highest scores have the highest sums. */
static void keep_groups(double *scores, int64_t experts, int64_t groups, int64_t k) {
    int64_t size = experts / groups;
    double sums[groups];
    int32_t best[2], kept[k];
    for (int64_t group = 0; group < groups; group++) {
        choose(best, scores + group * size, size, 2);
        sums[group] = scores[group * size + best[0]] + scores[group * size + best[1]];
    }
    choose(kept, sums, groups, k);
    for (int64_t group = 0, slot = 0; group < groups; group++) {
        if (slot < k && kept[slot] == group) slot++;
        else for (int64_t i = 0; i < size; i++) scores[group * size + i] = -INF;
    }
}

/* `scores` is overwritten. */
int certify_top_sigmoids(float *probs, int32_t *ids, double *scores, const float *bias,
                         int64_t rows, int64_t experts, int64_t k, int64_t normalize, double scale,
                         int64_t forced, int64_t groups, int64_t top_groups, int64_t threads) {
    for (int64_t i = 0; forced && i < rows * k; i++)
        if (ids[i] < 0 || ids[i] >= experts) return BAD_INDEX;
#pragma omp parallel for num_threads(threads_for(rows * experts * 16, threads))
    for (int64_t row = 0; row < rows; row++) {
        double *score = scores + row * experts, biased[experts], total = 0;
        int32_t *chosen = ids + row * k;
        for (int64_t i = 0; i < experts; i++) {
            score[i] = sigmoid(score[i]);
            biased[i] = score[i] + bias[i];
        }
        if (!forced && groups > 1) keep_groups(biased, experts, groups, top_groups);
        if (!forced) choose(chosen, biased, experts, k);
        for (int64_t slot = 0; slot < k; slot++) total += score[chosen[slot]];
        for (int64_t slot = 0; slot < k; slot++) {
            float prob = (float)(score[chosen[slot]] / (normalize ? total + 1e-20 : 1) * scale);
            narrow(probs + row * k + slot, &prob, 1, FP32);
        }
    }
    return OK;
}
