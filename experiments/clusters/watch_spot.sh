#!/usr/bin/env bash
# watch_spot.sh METADATA_URL: drain this Ray node when EC2 issues its two-minute interruption notice.
# Ray Train forwards a drain to the training workers, but nothing in Ray reads the notice.
metadata_url=${1:?pass the URL of the instance metadata service}/latest

request_metadata() { curl --silent --fail --noproxy '*' --max-time 2 "$@"; }

has_notice() {
  token=$(request_metadata -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$metadata_url/api/token") &&
    request_metadata -H "X-aws-ec2-metadata-token: $token" "$metadata_url/meta-data/spot/instance-action"
}

until has_notice && ray drain-node --address "$RAY_ADDRESS" --reason DRAIN_NODE_REASON_PREEMPTION \
  --reason-message 'spot termination notice' --deadline-remaining-seconds 120 "${@:2}"; do
  sleep 2
done
