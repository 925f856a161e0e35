def test_custom_layer_trains_to_output_resolution_and_matches_integer_call(load_example):
    example = load_example("custom_layer")
    first_loss, last_loss, differing_count = example["main"]()
    assert first_loss > 0.1
    assert last_loss < example["OUTPUT_SCALE"] ** 2
    assert differing_count == 0
