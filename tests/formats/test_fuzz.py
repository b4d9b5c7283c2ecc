from tests.formats import fuzzing


def test_a_mutated_file_loads_or_gives_our_own_error(tmp_path):
    for name, format_name, data in list(fuzzing.corpus(tmp_path)):
        for seed in range(100):
            (tmp_path / name).write_bytes(fuzzing.mutate(name, data, seed))
            try:
                fuzzing.exercise(tmp_path / name, format_name, seed)
            except Exception as error:
                raise AssertionError(f"{name} with seed {seed}") from error
