"""Print a run's results from pandas, Tune and Optuna, without a cluster: python analyse.py runs/demo"""

import sys

import mcbert_ray

results = mcbert_ray.load_results(sys.argv[1])

print("Scores, from pandas:")
print(results.scores.pivot_table("score", ["flops", "model"], "task").round(2).to_string())

print("\nSignificant differences:")
significant_comparisons = results.comparisons.query("distinguishable")
print(
    significant_comparisons[["task", "budget", "model", "other", "difference", "low", "high"]]
    .round(2)
    .to_string(index=False)
)

# A cell is one checkpoint on one task. `cell_name` is the same in Tune and Optuna.
cell_name = max(results.studies)

print(f"\nThe best trial of {cell_name}, from Tune's ResultGrid:")
best_result = results.result_grids[cell_name].get_best_result()
print({key: best_result.config[key] for key in ("learning_rate", "batch_size", "seed")})
print(best_result.metrics_dataframe[["training_iteration", "epoch_score"]].round(2).to_string(index=False))

print(f"\nThe configurations of {cell_name}, from Optuna's study:")
study = results.studies[cell_name]
scores = study.trials_dataframe().groupby(["params_learning_rate", "params_batch_size"])["value"]
print(scores.agg(["mean", "std", "count"]).round(2).to_string())
print("The best configuration:", study.user_attrs["winner"])
