#!/usr/bin/env bash
# cluster/iam/gcp.sh PROJECT BUCKET REPOSITORY LOCATION
# Makes the two service accounts that cluster/gcp.yaml names. The last two words name the image's
# repository in Artifact Registry.
set -euo pipefail
project=$1 bucket=$2 repository=$3 location=$4
export CLOUDSDK_CORE_PROJECT=$project
head=keblm-head@$project.iam.gserviceaccount.com node=keblm-node@$project.iam.gserviceaccount.com
in_runs="title=runs,expression=resource.name.startsWith('projects/_/buckets/$bucket/objects/runs/')"

for account in "$head" "$node"; do
  gcloud iam service-accounts create "${account%@*}"
  member=--member=serviceAccount:$account
  # The right to list cannot be narrowed to a folder, so reading covers the whole bucket.
  gcloud storage buckets add-iam-policy-binding "gs://$bucket" "$member" \
    --role=roles/storage.objectViewer --condition=None
  gcloud storage buckets add-iam-policy-binding "gs://$bucket" "$member" \
    --role=roles/storage.objectUser --condition="$in_runs"
  gcloud artifacts repositories add-iam-policy-binding "$repository" --location="$location" \
    "$member" --role=roles/artifactregistry.reader
done

permissions=(
  compute.instances.{create,delete,get,list,setLabels,setMetadata,setServiceAccount}
  compute.{disks.create,images.useReadOnly,zoneOperations.get}
  compute.subnetworks.{use,useExternalIp}
)
gcloud iam roles create keblmHead --project="$project" --permissions="$(IFS=,; echo "${permissions[*]}")"
gcloud projects add-iam-policy-binding "$project" --member="serviceAccount:$head" \
  --role="projects/$project/roles/keblmHead" --condition=None
gcloud iam service-accounts add-iam-policy-binding "$node" --member="serviceAccount:$head" \
  --role=roles/iam.serviceAccountUser
