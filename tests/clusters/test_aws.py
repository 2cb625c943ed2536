"""Tests of cluster.yaml and aws-stack.yaml with Ray's AWS provider. moto mocks AWS."""

import json
import os
import re
import subprocess
import sys
from unittest.mock import patch

import boto3
import pytest
import yaml
from botocore.exceptions import ClientError
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider  # noqa: PLC2701
from ray.autoscaler._private.commands import _bootstrap_config  # noqa: PLC2701

from tests.clusters.cluster_fixtures import AWS_CLUSTER_FILE, CLUSTERS_DIRECTORY, read_yaml

# moto lacks AWS's public SSM parameters for GPU images, so the template reads the parameter /image.
STACK_TEMPLATE = re.sub(r"/aws/service/\S+", "/image", (CLUSTERS_DIRECTORY / "aws-stack.yaml").read_text())
USER_CIDR = "203.0.113.7/32"


@pytest.fixture(scope="module")
def cluster_config(aws_environment, tmp_path_factory):
    """Return cluster.yaml as `ray up` resolves it."""
    image_id = boto3.client("ec2").describe_images()["Images"][0]["ImageId"]
    boto3.client("ssm").put_parameter(Name="/image", Value=image_id, Type="String")
    parameters = {"Bucket": "results", "SshFrom": USER_CIDR}
    boto3.client("cloudformation").create_stack(
        StackName=read_yaml(AWS_CLUSTER_FILE)["cluster_name"],
        TemplateBody=STACK_TEMPLATE,
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
        Capabilities=["CAPABILITY_IAM"],
    )
    # Ray writes a new SSH key to HOME.
    with patch.dict(os.environ, HOME=str(tmp_path_factory.mktemp("home"))):
        return _bootstrap_config(read_yaml(AWS_CLUSTER_FILE), no_config_cache=True)


@pytest.fixture(scope="module")
def node_provider(cluster_config):
    return AWSNodeProvider(cluster_config["provider"], cluster_config["cluster_name"])


@pytest.fixture(scope="module")
def instances_by_node_type(cluster_config, node_provider):
    return {
        name: launch_instance(node_provider, node_type)
        for name, node_type in cluster_config["available_node_types"].items()
    }


def launch_instance(node_provider, node_type):
    [instance] = node_provider.create_node(node_type["node_config"], {}, 1).values()
    instance.reload()
    return instance


def list_policy_statements(instance):
    iam = boto3.resource("iam")
    [role] = iam.InstanceProfile(instance.iam_instance_profile["Arn"].rpartition("/")[2]).roles
    # moto returns a role's inline policies as the repr of a dict.
    documents = [yaml.safe_load(str(policy.policy_document)) for policy in role.policies.all()]
    documents += [
        iam.PolicyVersion(policy.arn, policy.default_version_id).document
        for policy in role.attached_policies.all()
    ]
    return [statement for document in documents for statement in document["Statement"]]


def get_allowed_resources(instance, service_pattern):
    """Return the resources on which `instance` may call an action that matches `service_pattern`."""
    return {
        statement["Resource"]
        for statement in list_policy_statements(instance)
        if re.search(rf'"({service_pattern}:|\*)', json.dumps(statement["Action"]))
    }


def test_security_group_allows_only_ssh_from_user_address(instances_by_node_type):
    for instance in instances_by_node_type.values():
        [security_group] = instance.security_groups
        rules = boto3.resource("ec2").SecurityGroup(security_group["GroupId"]).ip_permissions
        cidr_rules = [
            (rule["FromPort"], rule["ToPort"], source["CidrIp"])
            for rule in rules
            for source in rule["IpRanges"] + rule["Ipv6Ranges"]
        ]
        group_rules = [
            (rule["IpProtocol"], peer["GroupId"]) for rule in rules for peer in rule["UserIdGroupPairs"]
        ]
        assert cidr_rules == [(22, 22, USER_CIDR)]
        assert group_rules == [("-1", security_group["GroupId"])]


def test_roles_allow_only_configured_bucket_and_ec2_only_on_head(instances_by_node_type):
    for instance in instances_by_node_type.values():
        assert get_allowed_resources(instance, "s3") == {"arn:aws:s3:::results", "arn:aws:s3:::results/*"}
    assert get_allowed_resources(instances_by_node_type["head"], "ec2")
    assert not get_allowed_resources(instances_by_node_type["gpu"], "(ec2|iam)")


def test_workers_are_spot_and_head_is_on_demand(instances_by_node_type):
    assert {name: instance.instance_lifecycle for name, instance in instances_by_node_type.items()} == {
        "head": None,
        "gpu": "spot",
    }


def test_workers_scale_to_zero_and_are_terminated(cluster_config, node_provider):
    node_type = cluster_config["available_node_types"]["gpu"]
    instance = launch_instance(node_provider, node_type)
    node_provider.terminate_nodes([instance.id])
    instance.reload()
    assert (node_type["min_workers"], instance.state["Name"]) == (0, "terminated")


def test_max_gpus_reads_bootstrapped_config(cluster_config, tmp_path):
    (tmp_path / "config").write_text(json.dumps(cluster_config))
    assert "GPU" not in cluster_config["available_node_types"]["head"]["resources"]
    assert (
        subprocess.check_output([sys.executable, CLUSTERS_DIRECTORY / "max_gpus.py", tmp_path / "config"])
        == b"8\n"
    )


def test_bootstrap_without_stack_raises_and_creates_no_security_group(aws_environment):
    cluster_config = read_yaml(AWS_CLUSTER_FILE)
    cluster_config["provider"] |= {"region": "us-east-2", "availability_zone": "us-east-2a"}
    with pytest.raises(ClientError, match="LaunchTemplate"):
        AWSNodeProvider.bootstrap_config(cluster_config)
    security_groups = boto3.client("ec2", "us-east-2").describe_security_groups()["SecurityGroups"]
    assert {security_group["GroupName"] for security_group in security_groups} <= {"default"}
