from snugfit.utils.slow_path_log import SlowPathLog


def test_each_slow_path_is_logged_once_and_joins_the_plans_list(caplog):
    planned = ["Blocks run unfused."]
    slow_paths = SlowPathLog(planned)
    for sentence in ["100% of the experts run one by one.", "Blocks run unfused."] * 2:
        slow_paths.report(sentence)
    assert planned == ["Blocks run unfused.", "100% of the experts run one by one."]
    assert caplog.messages == ["100% of the experts run one by one."]
    assert SlowPathLog().sentences == []
