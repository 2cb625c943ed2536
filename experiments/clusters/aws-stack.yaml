AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  The security group, roles and launch templates that mcbert-ray's cluster.yaml uses.
  The stack's name must equal cluster_name.

Parameters:
  Bucket:
    Type: String
    Description: The only bucket that the nodes may access. It must exist, and is not deleted with the stack.
    AllowedPattern: "[a-z0-9.-]{3,63}"
    ConstraintDescription: must be a bucket's name, without s3://
  SshFrom:
    Type: String
    Description: The CIDR range from which SSH connections are allowed.
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'
    ConstraintDescription: must be a CIDR range of /16 or narrower, such as 203.0.113.7/32
  Image:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Description: Resolved when the stack is deployed, so that every node gets the same NVIDIA driver.
    Default: /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id

Resources:
  Firewall:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one range, and anything between the nodes
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: !Ref SshFrom}

  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !GetAtt Firewall.GroupId
      SourceSecurityGroupId: !GetAtt Firewall.GroupId
      IpProtocol: "-1"

  UseBucket:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/*

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances]
                Resource: "*"
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: !Ref AWS::StackName}}
              - Effect: Allow
                Action: iam:PassRole
                Resource: !GetAtt WorkerRole.Arn
              - Effect: Allow # required for an account's first spot instance
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [!Ref HeadRole]}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [!Ref WorkerRole]}

  Head:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: !Sub ${AWS::StackName}-head
      LaunchTemplateData:
        ImageId: !Ref Image
        IamInstanceProfile: {Name: !Ref HeadProfile}
        SecurityGroupIds: [!GetAtt Firewall.GroupId]
        MetadataOptions: {HttpTokens: required}

  Worker:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: !Sub ${AWS::StackName}-worker
      LaunchTemplateData:
        ImageId: !Ref Image
        IamInstanceProfile: {Name: !Ref WorkerProfile}
        SecurityGroupIds: [!GetAtt Firewall.GroupId]
        MetadataOptions: {HttpTokens: required}
