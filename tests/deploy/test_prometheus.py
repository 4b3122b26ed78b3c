import yaml

from deployment import DEPLOY, dashboard_queries, metrics_named_in, output_of
from millpond import PathTable, WindowTable
from support import ENDLESS, ROOT, eventually, fetch, logged, scrape

RULES = DEPLOY / "prometheus/rules.yml"


def test_promtool_passes_the_config_and_the_rules_unit_tests():
    assert "SUCCESS" in output_of("promtool", "check", "config", RULES.parent / "prometheus.yml")
    assert "SUCCESS" in output_of("promtool", "test", "rules", ROOT / "tests/deploy/rules.test.yml")


def test_live_metrics_pass_promtool_and_hold_all_that_rules_dashboard_and_manual_name(
    serve, launch, tmp_path
):
    server = serve(PathTable("paths", max_lag=1), WindowTable("w", scorer="events")).server
    joining = ("--server", server.address, "--metrics=127.0.0.1:0")
    learner = launch("learner", "cartpole", *ENDLESS, "--out", tmp_path, *joining)
    actor = launch("actor", *joining)
    pages = [logged(each, r"http://(\S+)/metrics") for each in (learner, actor)]
    eventually(lambda: scrape(pages[0]).get(("millpond_learner_updates_total",), 0) > 1)
    live = set()
    for page in (server.metrics_address, *pages):
        output_of("promtool", "check", "metrics", input=fetch(f"http://{page}/metrics"))
        live |= {name for name, *_ in scrape(page)}

    rules = [r for group in yaml.safe_load(RULES.read_text())["groups"] for r in group["rules"]]
    recorded = {rule["record"] for rule in rules if "record" in rule}
    named = metrics_named_in(" ".join([*dashboard_queries(), *(rule["expr"] for rule in rules)]))
    assert {"millpond_table_fill_ratio", "millpond:sample_rate"} <= named <= live | recorded

    manual = (ROOT / "docs/metrics.md").read_text()
    prefixes = ["", *metrics_named_in(manual), "millpond_"]
    names = live | recorded | {rule["alert"] for rule in rules if "alert" in rule}
    assert [n for n in names if all(f"`{n.removeprefix(p)}`" not in manual for p in prefixes)] == []


def test_the_dashboard_takes_any_prometheus_data_source():
    dashboard = yaml.safe_load((DEPLOY / "grafana/dashboards/millpond.json").read_text())
    (variable,) = dashboard["templating"]["list"]
    assert (variable["type"], variable["query"]) == ("datasource", "prometheus")
    assert {each["datasource"]["uid"] for each in dashboard["panels"]} == {"${source}"}
    assert variable["name"] == "source"


def test_every_rule_and_panel_has_data_at_one_scrape_a_minute(tmp_path):
    rules = [r for group in yaml.safe_load(RULES.read_text())["groups"] for r in group["rules"]]
    recorded = {rule["record"]: rule["expr"] for rule in rules if "record" in rule}
    queries = [*recorded.values(), *dashboard_queries()]
    series = [
        {"series": name + ('{reason="stale"}' if "dropped" in name else ""), "values": "1+60x20"}
        for name in sorted(metrics_named_in(" ".join(queries)) - set(recorded))
    ]
    one = [{"labels": "{}", "value": 1}]
    checks = [
        {"expr": f"count({query})", "eval_time": at, "exp_samples": one}
        for query in queries
        for at in ("10m", "10m31s", "10m59s")
    ]
    rate = [{"labels": "millpond:sample_rate", "value": 1}]
    checks.append({"expr": "millpond:sample_rate", "eval_time": "10m", "exp_samples": rate})
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    file = {"rule_files": [str(RULES)], "evaluation_interval": "1m", "tests": [case]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(file))
    assert "SUCCESS" in output_of("promtool", "test", "rules", tmp_path / "test.yml")
