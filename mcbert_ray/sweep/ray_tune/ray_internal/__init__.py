"""Every use of a private API of Ray Tune or Ray AIR in the sweep.

These modules depend on the one minor release of Ray that pyproject.toml allows, and test_launch.py,
test_cluster.py and test_integrations.py in tests/sweep exercise them. Modules outside this package import
only the following names, whose signatures have no private type:

- `actor_pool`: `create_actor_pool`, `ActorPool` and `TrialResult`;
- `experiment_state`: `build_result_grid` and `serialize_experiment_state`.
"""
