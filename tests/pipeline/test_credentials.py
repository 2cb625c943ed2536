import traceback

import pytest

import mcbert_ray
from mcbert_ray.config.load import load_experiment
from mcbert_ray.errors import McbertError
from tests.support import create_small_experiment

SECRET_VALUE = "hunter2"
CREDENTIAL_URLS = [
    f"s3://KEY:{SECRET_VALUE}@bucket/glue",
    f"s3://KEY:wJal/{SECRET_VALUE}+x@bucket/glue",
    f"s3://bucket/glue?access_key=KEY&secret_key={SECRET_VALUE}",
    f"hf://user:{SECRET_VALUE}@datasets/a/b",
    f"hf://hf_{SECRET_VALUE}@datasets/a/b",
    f"https://{SECRET_VALUE}@localhost/a.txt",
    f"https://localhost/a.txt?X-Amz-Signature={SECRET_VALUE}",
]


@pytest.mark.parametrize("url", CREDENTIAL_URLS)
def test_url_with_credentials_is_not_recorded(project, url):
    error_output = project.run_failing_command("prepare", f"sweep.data={url}")
    assert "a URL contains credentials" in error_output and SECRET_VALUE not in error_output
    assert not project.run_directory.exists()


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"storage": CREDENTIAL_URLS[1]}, "storage"),
        ({"device": CREDENTIAL_URLS[0]}, "device"),
        ({"corpus": {"sources": [{"path": CREDENTIAL_URLS[0]}]}}, "corpus.sources.path"),
        ({"models": {"a": {"pretrained": CREDENTIAL_URLS[0]}}}, "models.a.pretrained"),
        ({"models": {CREDENTIAL_URLS[0]: {}}}, "models"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_traceback_names_key_but_not_credentials(tmp_path, settings, key):
    with pytest.raises(McbertError, match=f"^{key}: a URL contains credentials") as exception_info:
        load_experiment(create_small_experiment(tmp_path) | settings)
    assert SECRET_VALUE not in "".join(traceback.format_exception(exception_info.value))


def test_arguments_with_credentials_raise_before_any_request(project):
    url = f"unknown://KEY:{SECRET_VALUE}@bucket/run"
    for arguments in (["status", url], ["report", ".", "--output", url], ["export", ".", url], ["run", url]):
        error_output = project.invoke_cli(*arguments, exit_status=1)
        assert "a URL contains credentials" in error_output and SECRET_VALUE not in error_output
    for api_call in (lambda: mcbert_ray.load_results(url), lambda: mcbert_ray.run("demo", url)):
        with pytest.raises(McbertError, match=r"^a URL contains credentials"):
            api_call()


@pytest.mark.parametrize(
    "url", ["hf://datasets/a/b@main/en", "hf://a@main/b", "s3://bucket/a@b/c:d", "s3://bucket/part-?.txt"]
)
def test_revisions_and_patterns_are_not_credentials(tmp_path, url):
    settings = create_small_experiment(tmp_path) | {"corpus": {"sources": url}}
    assert load_experiment(settings).corpus.sources[0].path == url
