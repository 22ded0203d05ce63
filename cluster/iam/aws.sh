#!/usr/bin/env bash
# Makes the two roles that cluster/aws.yaml names. Run it once, after you fill in the two policies.
# aws-node.json lets a node list the whole bucket, or S3 would report a missing file as forbidden.
set -euo pipefail
cd "$(dirname "$0")"

trust='{"Version": "2012-10-17", "Statement": [
  {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}]}'
for role in keblm-head keblm-node; do
  aws iam create-role --role-name $role --assume-role-policy-document "$trust"
  aws iam put-role-policy --role-name $role --policy-name node --policy-document file://aws-node.json
  aws iam create-instance-profile --instance-profile-name $role
  aws iam add-role-to-instance-profile --instance-profile-name $role --role-name $role
done
aws iam put-role-policy --role-name keblm-head --policy-name head --policy-document file://aws-head.json

# The head may not make the role that an account's first spot instance needs.
aws iam get-role --role-name AWSServiceRoleForEC2Spot >/dev/null 2>&1 ||
  aws iam create-service-linked-role --aws-service-name spot.amazonaws.com
