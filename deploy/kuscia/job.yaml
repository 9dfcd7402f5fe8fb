# The party hub aggregates the updates of oslo, lima and pune.
apiVersion: kuscia.secretflow/v1alpha1
kind: KusciaJob
metadata:
  name: fashion
  namespace: cross-domain
spec:
  initiator: hub
  scheduleMode: Strict
  tasks:
    - alias: train
      taskID: fashion-train
      appImage: fedmq
      # The keys of a job file, as JSON.
      taskInputConfig: '{"model": "initial.safetensors", "rounds": 3, "quorum": 2, "config": {"lr": 0.05}}'
      # The quorum plus 1 for the broker. By default Kuscia fails the task when any one party fails.
      scheduleConfig: {minReservedMembers: 3}
      parties:
        - {domainID: hub, role: server}
        - {domainID: oslo, role: client}
        - {domainID: lima, role: client}
        - {domainID: pune, role: client}
