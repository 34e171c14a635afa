# Rscript oracles.R CASES.json ANSWERS.json: test each case with the R package that its `method` names.
# A case has `values` (tests x samples), `group`, and may have `pair`, `totals` and `cells`.
paths <- commandArgs(trailingOnly = TRUE)

run_case <- function(case) {
  group <- case$group
  pair <- factor(case$pair)
  design <- if (length(pair)) model.matrix(~ group + pair) else model.matrix(~group)
  fit_rows <- function(fit_row) {
    estimates <- apply(case$values, 1, function(y) coef(summary(suppressMessages(fit_row(y))))["group", 1:2])
    list(effect = estimates[1, ], error = estimates[2, ])
  }
  switch(case$method,
    edgeR = {
      counts <- edgeR::DGEList(case$values, lib.size = case$totals)
      counts <- edgeR::estimateDisp(counts, design, trend.method = "none")
      ratio <- edgeR::glmLRT(edgeR::glmFit(counts, design), coef = 2)$table # As in diffcyt.
      fit <- edgeR::glmQLFit(counts, design, dispersion = counts$common.dispersion, abundance.trend = FALSE)
      list(effect = ratio$logFC, p = ratio$PValue, quasi_p = edgeR::glmQLFTest(fit, coef = 2)$table$PValue)
    },
    limma = {
      plain <- limma::eBayes(limma::lmFit(case$values, design))
      weighted <- limma::eBayes(limma::lmFit(case$values, design, weights = case$cells), trend = TRUE) # As in diffcyt.
      list(effect = plain$coefficients[, 2], p = plain$p.value[, 2], weighted_p = weighted$p.value[, 2])
    },
    glmer = fit_rows(function(y) {
      sample <- factor(seq_along(y))
      lme4::glmer(y ~ group + (1 | sample), offset = log(case$totals), family = poisson)
    }),
    lmer = fit_rows(function(y) lme4::lmer(y ~ group + (1 | pair)))
  )
}

cases <- jsonlite::fromJSON(paths[1], simplifyDataFrame = FALSE)
jsonlite::write_json(lapply(cases, run_case), paths[2], digits = NA, na = "null")
